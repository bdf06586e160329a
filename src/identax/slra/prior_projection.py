"""The projection of records whose missing inputs have a prior from the neighboring samples.

Let E be the weighted sum of squared corrections of the N noisy values, and Q the sum of squared
deviations of the missing inputs from their prior means, in standard deviations. With an unknown
noise variance s, twice the negative log-likelihood is E / s + N log s + Q. Its minimum over s is
at s = E / N, and increases with E exp(Q / N), which is therefore the cost.

For a fixed s, the minimum over the trajectory is an ordinary projection in which each missing
input has the weight s / (its prior variance). For noise-free data s and these weights are zero.
By convention, s = 0 disables the prior, and the cost is then E.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from identax.lti.kernel import KernelRows
from identax.numerics.control_flow import create_zeros_like_result
from identax.numerics.implicit import attach_tangent
from identax.slra.projection import (
    DEFAULT_PROJECTION_OPTIONS,
    Projection,
    ProjectionFactor,
    differentiate_projection,
    project_on_behavior,
    solve_projection,
)
from identax.slra.weighted_data import Series, WeightedData

# Data whose misfit is below this fraction of their norm are noise-free.
NOISE_FREE_TOLERANCE = 1e-11


class NoiseEstimate(NamedTuple):
    """The noise variance s for one kernel, and the projection with the weights that it implies.

    Attributes:
        variance: The variance of a value with unit weight.
        is_active: Whether any prior has a weight above rounding error.
        projection: The result of `solve_projection` for `apply_prior(data, variance)`.
        factor: Its factorization.
    """

    variance: Float[Array, ""]
    is_active: Bool[Array, ""]
    projection: Projection
    factor: ProjectionFactor


class _IterationState(NamedTuple):
    """`estimate` is the result for the previous variance, and `log_residual` its log(E / N s)."""

    iteration: Array
    next_variance: Float[Array, ""]
    log_residual: Float[Array, ""]
    estimate: NoiseEstimate
    converged: Bool[Array, ""]


def apply_prior(data: WeightedData, noise_variance: Array) -> WeightedData:
    """Return `data` with its prior as measurements, weighted relative to `noise_variance`."""
    assert data.input_prior is not None
    mean, precision = data.input_prior
    prior_weights = noise_variance * precision
    # `typical_std` is unchanged: it sets the scale of the equations, which a few inputs do not.
    return dataclasses.replace(
        data,
        values=data.values + mean,
        weights=data.weights + prior_weights,
        std=jnp.where(precision > 0, lax.rsqrt(lax.stop_gradient(prior_weights)), data.std),
        input_prior=None,
    )


def has_prior_entries(data: WeightedData) -> Bool[Array, ""]:
    """Return whether any missing input has a prior."""
    assert data.input_prior is not None
    return jnp.any(data.input_prior.precision > 0)


def is_noise_free(data: WeightedData, unconstrained_cost: Array) -> Bool[Array, ""]:
    """Return whether a cost without the prior is zero, although the model is overdetermined.

    Such a solution is exact even if a gap contains a pulse that the prior makes improbable.
    """
    coefficient_count = len(data.tree.lags) * data.window_size
    is_overdetermined = data.count_redundant_equations() > coefficient_count
    max_cost = NOISE_FREE_TOLERANCE**2 * data.compute_energy()
    return is_overdetermined & (unconstrained_cost <= max_cost)


def estimate_noise_variance(
    rows: KernelRows,
    data: WeightedData,
    use_prior: Array | bool = True,
    *,
    test_noise_free: bool = False,
    tolerance: float = 1e-9,
    max_iterations: int = 40,
    max_secant_slope: float = 0.8,
) -> NoiseEstimate:
    """Solve s = E(s) / N by the secant method in log s, without derivatives.

    The iteration starts from above, where the missing inputs are at their prior means, so it finds
    the largest solution. For noise-free data it converges to zero quadratically.

    Args:
        rows: The kernel.
        data: Records with an `input_prior`.
        use_prior: If false, s is zero.
        test_noise_free: Whether to try s = 0 first, and keep it if `is_noise_free`.
        tolerance: The relative tolerance of s.
        max_iterations: The maximum number of projections.
        max_secant_slope: The upper bound of d log E / d log s, which limits the extrapolation.
    """
    rows, data = lax.stop_gradient((rows, data))
    noisy_count, energy = _count_noisy_values(data), data.compute_energy()
    rounding_level = 10 * DEFAULT_PROJECTION_OPTIONS.rounding_level
    rounding_cost = rounding_level**2 * energy
    initial_variance = jnp.where(use_prior & has_prior_entries(data), energy / noisy_count, 0)

    @jax.jit(inline=True)  # Traced once, for its shapes and for the loop.
    def project_at_variance(variance: Array) -> NoiseEstimate:
        is_active = noisy_count * variance > rounding_cost
        return NoiseEstimate(
            variance, is_active, *solve_projection(rows, apply_prior(data, variance))
        )

    def update_variance(state: _IterationState) -> _IterationState:
        variance = state.next_variance
        estimate = project_at_variance(variance)
        noise_cost = data.compute_cost(estimate.projection.correction)
        log_residual = jnp.log(noise_cost / (noisy_count * variance))
        log_step = jnp.log(variance / state.estimate.variance)
        slope = 1 + (log_residual - state.log_residual) / log_step
        # Far from the solution, an extrapolation could pass the largest one.
        is_near = (state.iteration > 0) & (jnp.abs(log_residual) < 1) & jnp.isfinite(slope)
        slope = jnp.where(is_near, jnp.clip(slope, 0, max_secant_slope), 0)
        max_error = tolerance * noise_cost + jnp.sqrt(noise_cost * rounding_cost)
        has_error = jnp.abs(noise_cost - noisy_count * variance) > max_error
        needs_prior = (state.iteration < 0) & (initial_variance > 0)
        needs_prior &= ~is_noise_free(data, estimate.projection.cost)
        return _IterationState(
            state.iteration + 1,
            jnp.where(
                needs_prior, initial_variance, variance * jnp.exp(log_residual / (1 - slope))
            ),
            log_residual,
            estimate,
            converged=~(needs_prior | (has_error & estimate.is_active)),
        )

    # The test of s = 0 is iteration −1, so that the projection is compiled once.
    initial_state = _IterationState(
        jnp.int32(-1 if test_noise_free else 0),
        jnp.zeros(()) if test_noise_free else initial_variance,
        jnp.zeros(()),
        create_zeros_like_result(project_at_variance, initial_variance),
        jnp.bool(False),
    )
    return lax.while_loop(
        lambda state: ~state.converged & (state.iteration < max_iterations),
        update_variance,
        initial_state,
    ).estimate


def differentiate_estimate(
    estimate: NoiseEstimate, rows: KernelRows, data: WeightedData
) -> tuple[Float[Array, ""], Projection]:
    """Return the variance and projection of `estimate`, with derivatives in `rows` and `data`."""
    arguments = rows, data, estimate.factor, estimate.is_active
    return attach_tangent(_compute_tangent, (estimate.variance, estimate.projection), arguments)


def _compute_tangent(
    solution: tuple[Array, Projection],
    primals: tuple[KernelRows, WeightedData, ProjectionFactor, Array],
    tangents: tuple[KernelRows, WeightedData, ProjectionFactor, Array],
) -> tuple[Array, Projection]:
    """Differentiate E(s) − N s = 0 by the implicit function theorem."""
    (variance, projection), (rows, data, factor, is_active) = solution, primals

    def evaluate_at_variance(
        variance: Array, rows: KernelRows, data: WeightedData
    ) -> tuple[Array, Projection]:
        result = differentiate_projection(projection, rows, apply_prior(data, variance), factor)
        return data.compute_cost(result.correction) - _count_noisy_values(data) * variance, result

    _, (residual_tangent, direct_tangent) = jax.jvp(
        lambda rows, data: evaluate_at_variance(variance, rows, data), (rows, data), tangents[:2]
    )
    _, (residual_slope, projection_slope) = jax.jvp(
        lambda variance: evaluate_at_variance(variance, rows, data), (variance,), (variance,)
    )
    log_tangent = -residual_tangent / jnp.where(is_active, residual_slope, jnp.inf)
    projection_tangent = jax.tree.map(
        lambda direct, slope: direct + log_tangent * slope, direct_tangent, projection_slope
    )
    return variance * log_tangent, projection_tangent


def compute_prior_cost(
    data: WeightedData, noise_variance: Array, projection: Projection
) -> tuple[Float[Array, ""], Float[Array, ""], Series]:
    """Return E exp(Q / N), the factor exp(Q / N), and the correction of `data.values`.

    `projection` is that of `apply_prior(data, noise_variance)`.
    """
    assert data.input_prior is not None
    mean, precision = data.input_prior
    prior_cost = jnp.where(noise_variance > 0, jnp.sum(precision * projection.correction**2), 0)
    penalty_factor = jnp.exp(prior_cost / _count_noisy_values(data))
    # `projection.cost` is accurate to second order, and a sum over the correction is not.
    noise_cost = jnp.maximum(projection.cost - noise_variance * prior_cost, 0)
    return noise_cost * penalty_factor, penalty_factor, projection.correction + mean


def project_with_prior(
    rows: KernelRows, data: WeightedData, noise_variance: Array
) -> tuple[Float[Array, ""], Series]:
    """Return the cost and the correction of `data.values`, with derivatives in all arguments."""
    projection, _ = project_on_behavior(rows, apply_prior(data, noise_variance))
    cost, _, correction = compute_prior_cost(data, noise_variance, projection)
    return cost, correction


def _count_noisy_values(data: WeightedData) -> Float[Array, ""]:
    return jnp.maximum(jnp.sum(data.weights > 0), 1).astype(float)
