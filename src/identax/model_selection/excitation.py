"""Whether the inputs are rich enough to determine a model and to expose a wrong one."""

import numpy as np

from identax.data.records import compute_sample_indices
from identax.prediction_error.fit import Fit


def is_persistently_exciting(
    fit: Fit, max_taps: int = 12, tolerance: float = 1e-13, collinearity_tolerance: float = 1e-7
) -> bool:
    """Return whether more delayed copies of each input are independent than the model has gains.

    Otherwise the model reproduces the response of any plant, as one of order 1 does for a single
    sinusoid. A record that starts in steady state also has its transient.

    Args:
        fit: The fit.
        max_taps: The most copies. Many are dependent within rounding errors for any smooth input.
        tolerance: The copies are dependent if a singular value per sample is below this.
        collinearity_tolerance: The same for the inputs themselves.
    """
    aligned, input_count = fit.alignment.records, fit.structure.input_count
    if not input_count:
        return True
    inputs = np.asarray(aligned.regressors)[:, :input_count]
    is_used = np.any(aligned.pattern.is_observed, axis=1)
    sample_indices = compute_sample_indices(tuple(np.bincount(aligned.pattern.record_indices)))

    def has_independent_taps(tap_count: int, tolerance: float) -> bool:
        rows = np.flatnonzero(is_used & (sample_indices >= tap_count - 1))
        windows = inputs[rows[:, None] - np.arange(tap_count)].reshape(
            len(rows), tap_count * input_count
        )
        if len(rows) <= windows.shape[1]:
            return True  # The size of the model is limited by the measurements already.
        return np.linalg.svdvals(windows - windows.mean(axis=0))[-1] > tolerance * np.sqrt(
            len(rows)
        )

    lag = -(-fit.order // len(fit.structure.output_delays))
    tap_count = min(lag + 2 + lag // input_count, max_taps)
    return has_independent_taps(1, collinearity_tolerance) and (
        fit.structure.start.is_steady or has_independent_taps(tap_count, tolerance)
    )
