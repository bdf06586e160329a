"""Detection of gross outliers and of sentinel values, such as −999."""

import dataclasses

import numpy as np
import scipy
from jaxtyping import Bool, Float

from identax.prediction_error.structure import MAX_DELAY

Table = Float[np.ndarray, "samples columns"]
Mask = Bool[np.ndarray, "samples columns"]

# The median of |a − b| for independent standard normal a and b.
MEDIAN_ABSOLUTE_DIFFERENCE = 0.954


@dataclasses.dataclass(frozen=True)
class OutlierDetector:
    """The rules. Each takes columns with NaN in their gaps.

    Attributes:
        threshold: An outlier is this many standard deviations of the noise from its neighbors.
        median_window: The neighbors in the running median. A run of outliers must be shorter than
            half of it.
        scale_window: The neighbors from which a locally higher noise level is estimated.
        min_relative_noise: The lowest noise level, relative to the range of a signal.
        min_input_distance: A sentinel in an input is this many ranges from all other values.
        min_explained_fraction: Outliers may be a response to an input if its changes, at one lag,
            explain this fraction of them.
        penalty: What each outlier adds to the criterion: −2 log of a prior probability of 1%.
    """

    threshold: float = 6.0
    median_window: int = 7
    scale_window: int = 21
    min_relative_noise: float = 1e-6
    min_input_distance: float = 3.0
    min_explained_fraction: float = 0.1
    penalty: float = 9.2

    def find_spikes(self, series: Table, measured: Table) -> Mask:
        """Return the values of `series`, which are `measured` or its residuals, that stand out."""
        mask = np.zeros(series.shape, bool)
        for index, column in enumerate(series.T):
            rows = np.flatnonzero(~np.isnan(column))
            if len(rows) < self.scale_window:
                continue
            values = column[rows]
            medians = scipy.ndimage.median_filter(values, self.median_window, mode="mirror")
            differences = np.abs(np.diff(values, prepend=values[1]))
            local = scipy.ndimage.median_filter(differences, self.scale_window, mode="mirror")
            noise = np.maximum(local, np.median(differences)) / MEDIAN_ABSOLUTE_DIFFERENCE
            noise = np.maximum(noise, self._compute_resolution(measured[rows, index]))
            mask[rows, index] = np.abs(values - medians) > self.threshold * noise
        return mask

    def find_output_sentinels(self, outputs: Table, max_candidates: int = 3) -> Mask:
        """Return the repeated values that the signal jumps to and from, in runs of any length."""
        mask = np.zeros(outputs.shape, bool)
        for index, column in enumerate(outputs.T):
            values = column[~np.isnan(column)]
            levels, counts = np.unique(values, return_counts=True)
            is_repeated = (counts > self.median_window // 2) & (counts < len(values) / 2)
            distances = np.abs(levels - np.median(values)) * counts
            for level in levels[is_repeated][np.argsort(-distances[is_repeated])[:max_candidates]]:
                is_level, others = values == level, values[values != level]
                jumps = np.abs(np.diff(values))[np.diff(is_level)]
                noise = np.median(np.abs(np.diff(others))) / MEDIAN_ABSOLUTE_DIFFERENCE
                noise = max(noise, self._compute_resolution(others))
                if np.ptp(others) > 0 and np.median(jumps) > self.threshold * noise:
                    mask[:, index] |= column == level
        return mask

    def find_input_sentinels(self, inputs: Table) -> Mask:
        """Return an input's lowest or highest value if it is rare, and far from all the others."""
        mask = np.zeros(inputs.shape, bool)
        for index, column in enumerate(inputs.T):
            levels = np.unique(column[~np.isnan(column)])
            for level, others in (levels[0], levels[1:]), (levels[-1], levels[:-1]):
                is_far = len(others) > 1 and np.abs(
                    others - level
                ).min() > self.min_input_distance * np.ptp(others)
                mask[:, index] |= is_far and np.mean(column == level) < 0.5 and column == level
        return mask

    def may_be_response(self, deviations: Table, inputs: Table) -> bool:
        """Return whether `deviations`, which are zero except at outliers, follow input changes."""
        size = scipy.fft.next_fast_len(len(inputs) + MAX_DELAY, real=True)

        def transform_changes(series: Table) -> np.ndarray:
            changes = np.abs(np.diff(series, axis=0))
            changes -= changes.mean(axis=0)
            return np.fft.rfft(changes / (np.linalg.norm(changes, axis=0) + 1e-100), size, axis=0)

        products = (
            transform_changes(deviations)[:, :, None] * transform_changes(inputs).conj()[:, None]
        )
        correlations = np.fft.irfft(products, size, axis=0)[: MAX_DELAY + 2]
        return bool(np.max(correlations**2, initial=0) > self.min_explained_fraction)

    def _compute_resolution(self, values: np.ndarray) -> float:
        """Return half the quantization step. Most differences of a coarse signal are zero."""
        levels = np.unique(values)
        if len(levels) < 3:  # The one difference may be that to an outlier.
            return 0.0
        typical_range = np.ptp(np.quantile(values, [0.1, 0.9]))
        return max(np.diff(levels).min() / 2, self.min_relative_noise * typical_range)
