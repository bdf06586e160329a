"""The information that the neighboring samples of an exact input give about a missing one."""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from identax._jax.rare_branches import branch_on_rare_condition
from identax._jax.tracing import is_traced
from identax.common.types import NumericArray
from identax.data.imputation import krige_column
from identax.data.records import Samples

# Neighbors that explain less than this fraction of an input's variance give no prior.
MIN_EXPLAINED_VARIANCE = 0.1
# A jump that n samples never show may still have the probability 3 / n (the 95% bound), and its
# mean square is twice the input's variance. A prior variance is at least this × variance / n.
UNOBSERVED_JUMP_FACTOR = 6.0


class InputPrior(NamedTuple):
    """Independent Gaussian priors, in the shape of the data. Both fields are zero without one."""

    mean: Samples
    precision: Samples

    def shift_mean(self, shift: Samples) -> "InputPrior":
        """Return the prior with `shift` added to the mean of each entry that has one."""
        return self._replace(mean=self.mean + shift * (self.precision > 0).astype(float))


def compute_input_prior(
    values: Samples,
    weights: Samples,
    unconstrained_mask: Samples,
    lengths: tuple[int, ...],
    inputs: tuple[int, ...],
) -> InputPrior | None:
    """Return the prior of the NaN in those `inputs` that are exact wherever they are observed.

    Args:
        values: The concatenated records.
        weights: From zero (missing) to infinity (exact); one row, or one for each sample.
        unconstrained_mask: The entries that get no prior; one row, or one for each sample.
        lengths: The length of each record.
        inputs: The columns of the inputs.

    Returns:
        The prior, or None if no entry can have one.
    """
    if not is_traced(weights):
        inputs = tuple(column for column in inputs if np.isinf(weights[:, column]).any())
    if not is_traced(values):
        inputs = tuple(column for column in inputs if np.isnan(values[:, column]).any())
    if not inputs:
        return None
    if is_traced(values, weights, unconstrained_mask):
        return _compute_traced_prior(values, weights, unconstrained_mask, lengths, inputs)
    if np.isinf(values).any():  # The caller reports this error.
        return None
    prior = _compute_prior(np.asarray(values), weights, unconstrained_mask, lengths, inputs, np)
    return prior if prior.precision.any() else None


@partial(jax.jit, static_argnames=("lengths", "inputs"))
def _compute_traced_prior(
    values: Samples,
    weights: Samples,
    unconstrained_mask: Samples,
    lengths: tuple[int, ...],
    inputs: tuple[int, ...],
) -> InputPrior:
    return branch_on_rare_condition(
        jnp.isnan(values[:, inputs]).any(),
        lambda: _compute_prior(values, weights, unconstrained_mask, lengths, inputs, jnp),
        lambda: InputPrior(jnp.zeros(values.shape), jnp.zeros(values.shape)),
    )


def _compute_prior(
    values: Samples,
    weights: Samples,
    unconstrained_mask: Samples,
    lengths: tuple[int, ...],
    inputs: tuple[int, ...],
    xp: ModuleType,
) -> InputPrior:
    observed_mask = xp.isfinite(values) & (weights > 0)
    is_exact = (xp.isinf(weights) | ~observed_mask).all(axis=0) & observed_mask.any(axis=0)
    prior_mask = xp.isnan(values) & ~unconstrained_mask & is_exact[None, :]
    # A column without observations is replaced by zeros, to keep its statistics finite.
    observed_values = xp.where(observed_mask, values, xp.where(is_exact, np.nan, 0)[None, :])
    zeros = xp.zeros(len(values))
    columns = [
        _compute_column_prior(column, lengths, xp) if index in inputs else (zeros, zeros)
        for index, column in enumerate(observed_values.T)
    ]
    mean, precision = (xp.stack(field, axis=1) for field in zip(*columns, strict=True))
    prior_mask &= precision > 0
    return InputPrior(xp.where(prior_mask, mean, 0), xp.where(prior_mask, precision, 0))


def _compute_column_prior(
    column: NumericArray, lengths: tuple[int, ...], xp: ModuleType
) -> tuple[NumericArray, NumericArray]:
    """Return the kriged value of each sample, and the precision that its neighbors contribute.

    That is 1 / (kriging variance) − 1 / (column variance). The second term only shrinks an estimate
    toward the mean, which a fit would compensate with too high a gain.
    """
    kriged, column_variance = krige_column(column, lengths, xp), xp.nanvar(column)
    is_varying = column_variance > 0
    column_variance = xp.where(is_varying, column_variance, 1)
    explained = 1 - kriged.variances / column_variance
    is_informative = is_varying & (explained > MIN_EXPLAINED_VARIANCE)
    explained = xp.where(is_informative, explained, 1)

    # The kriging variance is an average, and too low where a piecewise constant input jumps.
    observed_count = xp.sum(~xp.isnan(column)).astype(float)
    min_variance = xp.maximum(
        (kriged.neighbor_differences / 2) ** 2,
        UNOBSERVED_JUMP_FACTOR * column_variance / observed_count,
    )
    variance = xp.maximum(kriged.variances / explained, min_variance)
    return kriged.values, xp.where(is_informative, 1 / variance, 0)
