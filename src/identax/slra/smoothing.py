"""The closest trajectory of a given model, and which imputed values the data determine."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from identax.lti.kernel import KernelRows
from identax.lti.realization import kernel_to_rows
from identax.slra.constraints import create_homogeneous_operator, is_feasible
from identax.slra.prior_projection import (
    apply_prior,
    compute_prior_cost,
    differentiate_estimate,
    estimate_noise_variance,
)
from identax.slra.problem import ProjectionProblem
from identax.slra.projection import (
    Projection,
    ProjectionFactor,
    compute_misfit_norm,
    project_on_behavior,
    refine_projection,
)
from identax.slra.representation import KernelRepresentation
from identax.slra.weighted_data import Series, WeightedData


class SmoothingResult(NamedTuple):
    """The projection of records on a given model.

    Attributes:
        misfit: Infinite if the exact values are infeasible, and NaN if it is not accurate.
        trajectory: The closest trajectory; NaN in both of those cases.
        undetermined_mask: The missing values that the data do not determine, if requested.
        is_accurate: Whether rounding errors are negligible.
    """

    misfit: Float[Array, ""]
    trajectory: Series
    undetermined_mask: Bool[Array, "slots variables"]
    is_accurate: Bool[Array, ""]


def smooth_records(
    model: KernelRepresentation, problem: ProjectionProblem, find_undetermined: bool
) -> SmoothingResult:
    """Project the records on the behavior of `model`."""
    offset = jnp.zeros(problem.values.shape[1]) if model.offset is None else model.offset
    unscaled_rows = kernel_to_rows(model.kernel)

    def smooth_data(raw_data: WeightedData) -> SmoothingResult:
        data = raw_data.standardize(offset, jnp.ones(()))
        rows = unscaled_rows / _compute_row_scales(lax.stop_gradient(unscaled_rows), data)
        if data.input_prior is None:
            projection, factor = project_on_behavior(rows, data)
            cost, correction, _ = projection
            projected_data = data
        else:
            estimate = estimate_noise_variance(rows, data, test_noise_free=True)
            variance, projection = differentiate_estimate(estimate, rows, data)
            cost, _, correction = compute_prior_cost(data, variance, projection)
            projected_data, factor = apply_prior(data, variance), estimate.factor
        trajectory = jnp.where(data.missing_mask, offset[None, :], raw_data.values) + correction
        has_solution = is_feasible(rows, data, correction) | ~data.is_overconstrained()
        if find_undetermined and not data.tree.time_invariant:
            undetermined_mask = _find_undetermined_entries(
                rows, data, projected_data, factor, projection.cost
            )
        else:
            undetermined_mask = jnp.zeros(trajectory.shape, bool)
        return SmoothingResult(
            jnp.where(has_solution, compute_misfit_norm(cost, data, correction), jnp.inf),
            jnp.where(has_solution, trajectory, jnp.nan),
            undetermined_mask,
            _is_accurate(rows, projected_data, projection),
        )

    result = problem.run(smooth_data)
    nan_if_invalid = jnp.where(problem.has_invalid_entries() | ~result.is_accurate, jnp.nan, 0.0)
    return result._replace(
        misfit=result.misfit + nan_if_invalid, trajectory=result.trajectory + nan_if_invalid
    )


def _compute_row_scales(rows: KernelRows, data: WeightedData) -> Float[Array, "outputs 1"]:
    """Return the noise level of each row, as a power of two so that division by it is exact."""
    window_std = jnp.tile(data.typical_std, data.tree.lag + 1)
    scales = jnp.max(jnp.abs(rows) * window_std[None, :], axis=1, keepdims=True)
    scales = jnp.where(scales > 0, scales, jnp.abs(rows).max(axis=1, keepdims=True))
    exponent_bits = lax.bitcast_convert_type(scales, jnp.int64) & (0x7FF << 52)
    return lax.bitcast_convert_type(exponent_bits, jnp.float64)


def _is_accurate(
    rows: KernelRows, data: WeightedData, projection: Projection, tolerance: float = 1e-3
) -> Bool[Array, ""]:
    """Return whether rounding changes the cost by less than `tolerance`, relatively.

    A cost below tolerance² times the data's energy is compared with that instead.
    """
    cost, correction, multipliers = projection
    term_sums = jnp.abs(rows) @ jnp.tile(jnp.abs(data.values).max(axis=0), data.tree.lag + 1)
    rounding_error = jnp.finfo(float).eps * term_sums.max() * jnp.linalg.norm(multipliers)
    rounding_error += jnp.abs(cost - data.compute_cost(correction))
    max_error = tolerance * (cost + tolerance**2 * data.compute_energy())
    # With overconstrained samples the multipliers include the slack, so the bound does not apply.
    return (rounding_error <= max_error) | data.is_overconstrained()


def _find_undetermined_entries(
    rows: KernelRows,
    data: WeightedData,
    projected_data: WeightedData,
    factor: ProjectionFactor,
    cost: Array,
    *,
    max_guess_sensitivity: float = 1e-5,
    probe_count: int = 6,
) -> Bool[Array, "slots variables"]:
    """Project random noise, with large random initial guesses in the gaps, `probe_count` times.

    A missing value is undetermined if it retains more than `max_guess_sensitivity` of its initial
    guess, or if the noise changes it by more than the standard deviation of its channel.
    `projected_data` is `data` with any input prior applied, and `factor` and `cost` belong to it.
    """
    apply_constraints = create_homogeneous_operator(rows, data)
    channel_std = data.compute_center_and_scale(subtract_mean=True)[1][None, :]
    # Without redundant equations the noise estimate is zero, and only the guesses count.
    degrees_of_freedom = jnp.maximum(projected_data.count_redundant_equations(), 1).astype(float)
    noise_std = jnp.sqrt(cost / degrees_of_freedom) * data.std
    is_unconstrained = data.missing_mask
    if data.input_prior is not None:
        has_prior = data.input_prior.precision > 0
        noise_std = jnp.where(has_prior, lax.rsqrt(data.input_prior.precision), noise_std)
        is_unconstrained &= ~has_prior
    probe_std = jnp.where(is_unconstrained, channel_std / max_guess_sensitivity, noise_std)

    def add_probe(mean_squares: Array, seed: Array) -> tuple[Array, None]:
        probe = probe_std * jax.random.normal(jax.random.key(seed), probe_std.shape)
        noise = jnp.where(is_unconstrained, 0, probe)
        projection, _ = refine_projection(
            projected_data,
            factor,
            lambda x: apply_constraints(x + noise.reshape(x.shape)),
            initial_correction=jnp.where(is_unconstrained, probe, 0),
        )
        return mean_squares + (noise + projection.correction) ** 2 / probe_count, None

    mean_squares, _ = lax.scan(add_probe, jnp.zeros_like(probe_std), jnp.arange(probe_count))
    return data.missing_mask & (mean_squares > channel_std**2)
