"""The block wild bootstrap of a linear model: each block of residuals gets a random sign."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from identax.api.linear.linear_fit import LinearFit
from identax.api.linear.plant_estimate import convert_to_user_units
from identax.api.linear.state_space_fit import StateSpaceFit
from identax.common.blas import BLAS_LIMIT
from identax.lti.kernel import count_directions


def count_residual_degrees_of_freedom(fit: LinearFit) -> int:
    """Return the number of equations, minus the missing values and the model's parameters."""
    model = fit.model
    parameter_count = sum(count_directions(model.lags, model.variables, model.offset is not None))
    return _count_redundant_equations(fit) - parameter_count


def create_linear_resampler(fit: LinearFit) -> Callable[[Array], LinearFit]:
    """Return a traceable function from an integer seed to the fit of one resampled data set.

    Sign changes of whole blocks preserve the residuals' autocorrelation, missing values and
    weights. `count_residual_degrees_of_freedom(fit)` must be positive.
    """
    residuals = fit._compute_residuals()
    # Fitted residuals are smaller than the noise by the inverse of this factor.
    inflation = np.sqrt(_count_redundant_equations(fit) / count_residual_degrees_of_freedom(fit))
    block_indices = np.arange(len(residuals)) // _choose_block_length(residuals)
    block_count = block_indices[-1] + 1

    def fit_resampled_data(seed: Array) -> LinearFit:
        signs = jax.random.rademacher(jax.random.key(seed), (block_count, 1), float)
        return fit._refit_perturbed((inflation * signs[block_indices] - 1) * residuals)

    return fit_resampled_data


def resample_state_space_fit(
    fit: StateSpaceFit, draws: int, seed: tuple[int, ...]
) -> StateSpaceFit:
    """Return a stack of fits with the same structure and constraints.

    The signs of the one-step prediction errors change, while the samples that predict them stay
    as measured. Unlike a new simulation, that holds under feedback and for an unstable plant.
    """
    estimator, random = fit._create_estimator(), np.random.default_rng(seed)
    optimum = estimator.fit_to_convergence(fit._predictor, np.inf)
    correlation_time = optimum.compute_correlation_times().max()
    residuals, sample_count = optimum.residuals, optimum.sample_counts.sum()
    parameter_count = optimum.structure.count_parameters(optimum.order, len(fit.baselines))
    inflation = np.sqrt(sample_count / max(sample_count - parameter_count, 1))
    block_indices = np.arange(len(residuals)) // _choose_block_length(residuals)

    members = []
    with BLAS_LIMIT.hold():
        for _ in tqdm(range(draws), desc="bootstrap", unit=" fits", delay=10, leave=False):
            signs = random.choice([-1, 1], (block_indices[-1] + 1, 1))
            draw = estimator.fit_to_convergence(
                optimum.predictor,
                correlation_time,
                (inflation * signs[block_indices] - 1) * residuals,
            )
            estimate = convert_to_user_units(
                draw, fit._records, fit._units, fit.model.dt, fit.model.names
            )
            member = dataclasses.replace(
                fit, _status=np.int32(draw.status), _estimate=estimate, _predictor=draw.predictor
            )
            members.append(jax.tree.leaves(member))

    def stack_leaves(*leaves: np.ndarray) -> np.ndarray:
        """Stack a leaf of each member. The data, which all of them share, are not copied."""
        if all(leaf is leaves[0] for leaf in leaves):
            return np.broadcast_to(leaves[0], (draws, *np.shape(leaves[0])))
        return np.array(leaves)

    return jax.tree.unflatten(jax.tree.structure(fit), list(map(stack_leaves, *members)))


def _count_redundant_equations(fit: LinearFit) -> int:
    """Return the number of equations that remain once the missing values are solved for."""
    lengths = fit._data_format.lengths
    window_count = sum(lengths) - (fit.model.lag * len(lengths) if fit._past is None else 0)
    return window_count * len(fit.model.lags) - int(np.isnan(fit._values).sum())


def _choose_block_length(
    residuals: Float[np.ndarray, "samples variables"], min_block_count: int = 8
) -> int:
    """Return the block length that best estimates the variance of a sum of AR(1) noise."""
    variances = np.sum(residuals**2, axis=0)
    autocovariances = np.sum(residuals[1:] * residuals[:-1], axis=0)
    is_noisy = variances > 0
    autocorrelation = np.abs(autocovariances[is_noisy] / variances[is_noisy]).max(initial=0)
    correlation_length = max(2 * autocorrelation / (1 - autocorrelation**2), 1)
    optimal_length = (1.5 * len(residuals) * correlation_length**2) ** (1 / 3)
    return int(min(optimal_length, len(residuals) / min_block_count)) + 1
