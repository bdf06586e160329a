"""The choice among fits that minimize the simulation error, whose residuals may be colored."""

import numpy as np

from identax.prediction_error.fit import Fit
from identax.prediction_error.likelihood import MIN_VARIANCE


def compute_simulation_improvement(old: Fit, new: Fit, penalty: float) -> float:
    """Return the decrease of the simulation errors' deviance, less `penalty` for each parameter.

    The errors are compared where both fits have one, at the effective sample size of `new`.
    """
    errors = np.array([fit.alignment.restore_rows(fit.disturbances) for fit in (old, new)])
    is_shared = ~np.isnan(errors).any(axis=0)
    sample_counts = np.maximum(is_shared.sum(axis=0), 1)
    errors = np.where(is_shared, errors, 0)
    squares = np.sum(errors**2, axis=1) - errors.sum(axis=1) ** 2 / sample_counts
    variances = squares / errors.shape[1]
    parameter_counts = np.array(
        [fit.predictor.replace_structure(noise_size=0).count_parameters() for fit in (old, new)]
    )
    free_fractions = np.maximum(1 - parameter_counts / sample_counts.sum(), 1 / sample_counts.sum())
    log_variances = np.log(variances / free_fractions[:, None] + MIN_VARIANCE)
    effective_counts = free_fractions.min() * sample_counts / new.compute_correlation_times()
    # The unbiased variances include a penalty of 1 for each parameter.
    penalty = (penalty - 1) * (parameter_counts[1] - parameter_counts[0])
    return float(effective_counts @ (log_variances[0] - log_variances[1]) - penalty)
