"""Estimates of missing input samples, computed from the observed inputs alone."""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from identax._jax.rare_branches import branch_on_rare_condition
from identax._jax.tracing import is_traced
from identax.common.types import NumericArray
from identax.data.records import Samples
from identax.numerics.interpolation import accumulate_maximum, find_observed_neighbors

# The autocorrelation is clipped to this distance from 0 and 1: its logarithm must be finite,
# and the weights of two neighbors unique.
MIN_CORRELATION = 1e-9


class _PairSums(NamedTuple):
    """Σ 1, Σ (a² + b²) / 2 and Σ (a − b)² / 2 over the observed pairs (a, b) at each lag."""

    counts: NumericArray
    squares: NumericArray
    squared_differences: NumericArray


class KrigingResult(NamedTuple):
    """The estimates of the missing values of one column.

    Attributes:
        values: The column, with the estimates in its gaps.
        variances: The variance of each estimate's error; zero for observed values.
        neighbor_differences: The difference of the two neighbors; zero if either is absent.
    """

    values: NumericArray
    variances: NumericArray
    neighbor_differences: NumericArray


def impute_inputs(u: Samples, lengths: tuple[int, ...]) -> Samples:
    """Return `u` with each NaN replaced by its best linear estimate from its two neighbors.

    This is simple kriging with the column's empirical autocorrelation. It tends to linear
    interpolation for a slow input, and to the record's mean for a white one.
    """
    if not u.size:
        return u
    if is_traced(u):
        return _impute_traced(u, lengths)
    return _impute_columns(np.asarray(u), lengths, np) if np.isnan(u).any() else u


def estimate_missing_values(
    values: np.ndarray, lengths: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `impute_inputs`, and the variance of each of its errors."""
    estimates, variances = values.copy(), np.zeros(values.shape)
    for index in np.flatnonzero(np.isnan(values).any(axis=0)):
        estimates[:, index], variances[:, index], *_ = krige_column(values[:, index], lengths, np)
    return estimates, variances


def bridge_inputs(
    values: Samples, lengths: tuple[int, ...], input_count: int, max_relative_error: float = 0.05
) -> np.ndarray:
    """Return the signals with the short gaps in their inputs interpolated.

    A fit estimates the inputs that remain missing. It must not estimate those that interpolation
    predicts well, since they would absorb what a linear model cannot explain.
    """
    inputs, outputs = np.hsplit(np.asarray(values), [input_count])
    return np.hstack([interpolate_short_gaps(inputs, lengths, max_relative_error), outputs])


def interpolate_short_gaps(
    values: np.ndarray, lengths: tuple[int, ...], max_relative_error: float
) -> np.ndarray:
    """Return `values` interpolated linearly wherever the expected error is small.

    The mean squared error follows from the variogram, which is half the mean squared difference
    at each lag. It may be at most `max_relative_error` times the column's variance.
    """
    values = values.copy()
    record_start, record_end = _compute_record_bounds(lengths)
    for column in values.T:
        observed_mask = ~np.isnan(column)
        if observed_mask.all():
            continue
        before, after = find_observed_neighbors(observed_mask, np)
        gaps = np.flatnonzero(~observed_mask & (before >= record_start) & (after < record_end))
        if not len(gaps):
            continue
        left, right = before[gaps], after[gaps]
        sums = _sum_over_pairs(np.nan_to_num(column - np.nanmean(column)), observed_mask, np)
        # The variogram is made non-decreasing, since interpolation cannot exploit periodicity.
        variogram = np.maximum.accumulate(sums.squared_differences / np.maximum(sums.counts, 1))
        fraction = (gaps - left) / (right - left)
        to_neighbors = (1 - fraction) * variogram[gaps - left] + fraction * variogram[right - gaps]
        error = 2 * to_neighbors - 2 * fraction * (1 - fraction) * variogram[right - left]
        is_accurate = error <= max_relative_error * np.nanvar(column)
        interpolated = column[left] + fraction * (column[right] - column[left])
        column[gaps] = np.where(is_accurate, interpolated, np.nan)
    return values


@partial(jax.jit, static_argnums=1)
def _impute_traced(u: jax.Array, lengths: tuple[int, ...]) -> Samples:
    return branch_on_rare_condition(
        jnp.isnan(u).any(), lambda: _impute_columns(u, lengths, jnp), lambda: u
    )


def _impute_columns(u: Samples, lengths: tuple[int, ...], xp: ModuleType) -> Samples:
    return xp.stack([krige_column(column, lengths, xp).values for column in u.T], axis=1)


def krige_column(column: NumericArray, lengths: tuple[int, ...], xp: ModuleType) -> KrigingResult:
    """Estimate each NaN of `column`, which holds records of `lengths`, from its two neighbors."""
    observed_mask, index = ~xp.isnan(column), np.arange(len(column))
    record_start, record_end = _compute_record_bounds(lengths)

    def sum_by_record(series: NumericArray) -> NumericArray:
        cumulative = xp.pad(xp.cumsum(series), (1, 0))
        return cumulative[record_end] - cumulative[record_start]

    # A record without observations takes the mean of the others.
    overall_mean = xp.nanmean(column)
    deviation_sums = sum_by_record(xp.where(observed_mask, column - overall_mean, 0))
    observed_counts = sum_by_record(observed_mask.astype(float))
    mean = overall_mean + deviation_sums / xp.maximum(observed_counts, 1)
    centered = xp.where(observed_mask, column - mean, 0)
    correlation = _compute_autocorrelation(centered, observed_mask, xp)

    before, after = find_observed_neighbors(observed_mask, xp)
    has_before, has_after = before >= record_start, after < record_end
    before, after = xp.maximum(before, 0), xp.minimum(after, len(column) - 1)
    # The correlations of each sample with its two neighbors, and between those.
    left = xp.where(has_before, correlation[index - before], 0)
    right = xp.where(has_after, correlation[after - index], 0)
    mutual = xp.where(has_before & has_after & ~observed_mask, correlation[after - before], 0)
    left_weight, right_weight = left - mutual * right, right - mutual * left
    estimate = (left_weight * centered[before] + right_weight * centered[after]) / (1 - mutual**2)
    explained = (left_weight * left + right_weight * right) / (1 - mutual**2)
    variance = xp.nanvar(column) * xp.maximum(1 - explained, MIN_CORRELATION)
    return KrigingResult(
        xp.where(observed_mask, column, mean + estimate),
        xp.where(observed_mask, 0, variance),
        xp.where(has_before & has_after, centered[after] - centered[before], 0),
    )


def _compute_autocorrelation(
    centered: NumericArray, observed_mask: NumericArray, xp: ModuleType, min_z_score: float = 3.0
) -> NumericArray:
    """Return a non-increasing autocorrelation at every lag, for a series with zeros in its gaps.

    A value whose Fisher z-score is below `min_z_score` is sampling error, and counts as zero.
    """
    sums = _sum_over_pairs(centered, observed_mask, xp)
    # Normalizing by the same pairs has less sampling error than by the column's variance.
    is_estimable = (sums.counts > 0.5) & (sums.squares > MIN_CORRELATION * sums.squares[0])
    squares = xp.where(is_estimable, sums.squares, 1)
    variogram = xp.where(is_estimable, sums.squared_differences, 0) / squares
    # It is made non-increasing, since two neighbors cannot exploit periodicity.
    correlation = 1 - accumulate_maximum(variogram, xp)
    threshold = xp.tanh(min_z_score / xp.sqrt(observed_mask.sum().astype(float)))
    correlation = xp.where(correlation > threshold, correlation, 0)
    log_correlation = xp.log(xp.clip(correlation, MIN_CORRELATION, 1 - MIN_CORRELATION))

    # A periodic pattern of gaps leaves lags without pairs, across which it decays exponentially.
    lag = np.arange(len(centered))
    before, after = find_observed_neighbors(is_estimable, xp)
    before, after = xp.maximum(before, 0), xp.minimum(after, len(centered) - 1)
    fraction = (lag - before).astype(float) / xp.maximum(after - before, 1).astype(float)
    return xp.exp((1 - fraction) * log_correlation[before] + fraction * log_correlation[after])


def _sum_over_pairs(
    centered: NumericArray, observed_mask: NumericArray, xp: ModuleType
) -> _PairSums:
    size = len(centered)
    series = xp.stack([observed_mask.astype(float), centered, centered**2])
    count, value, square = xp.fft.rfft(series, 2 * size)
    spectra = xp.stack([count * count.conj(), square * count.conj(), value * value.conj()]).real
    counts, squares, products = xp.fft.irfft(spectra)[:, :size]
    return _PairSums(counts, squares, squares - products)


def _compute_record_bounds(lengths: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each sample, the index of its record's first sample, and one past its last."""
    ends = np.cumsum(lengths)
    return np.repeat(ends - lengths, lengths), np.repeat(ends, lengths)
