"""The misfit (M): the weighted projection of the data on a kernel's behavior.

With ŵ = w + x, it solves [W Gᵀ; G 0] [x; λ] = [0; −G w], where x is zero on exact entries. The
factorization caps the standard deviations of entries with zero or very small weights, and
iterative refinement against the true weights then removes the effect of the cap.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from identax.lti.kernel import KernelRows, split_rows
from identax.numerics.control_flow import create_zeros_like_result
from identax.numerics.implicit import attach_tangent
from identax.slra.constraints import (
    EquationValues,
    ResidualFunction,
    build_chunk_matrix,
    create_homogeneous_operator,
    create_residual_function,
)
from identax.slra.weighted_data import Series, WeightedData
from identax.slra.whitening import Whitener, build_whitener, whiten_residuals


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ProjectionOptions:
    """The settings of the factorization and of its iterative refinement.

    Attributes:
        std_caps: The candidate caps, as multiples of a typical standard deviation. A weakly
            determined missing value needs a high cap, and an ill-conditioned kernel a low one.
        initial_cap_index: The cap that is tried first.
        cap_tolerance: A cap is too high if violated equations exceed this fraction of the cost.
        tolerance: Refinement converges when it changes the cost by less than this fraction.
        max_iterations: The maximum number of refinement iterations.
        rounding_level: A correction below this fraction of the data is rounding error.
        divergence_threshold: A negative second-order term beyond this fraction of the cost means
            that refinement diverged. It is then added, so that divergence cannot lower the cost.
        stiffness_ratio: Standard deviations this far above the typical one lose digits in the
            first iteration, and need a second.
        min_slack: The slack that keeps Γ nonsingular.
        overconstrained_slack: The slack of equations in which exact values may leave no unknown.
    """

    std_caps: tuple[float, ...] = (1e3, 1e5, 1e7)
    initial_cap_index: int = 1
    cap_tolerance: float = 1e-8
    tolerance: float = 1e-10
    max_iterations: int = 4
    rounding_level: float = 1e-14
    divergence_threshold: float = 1e-3
    stiffness_ratio: float = 1e2
    min_slack: float = 1e-30
    overconstrained_slack: float = 1e-8


DEFAULT_PROJECTION_OPTIONS = ProjectionOptions()


class ProjectionFactor(NamedTuple):
    """The factorization of Γ for capped variances.

    Attributes:
        whitener: The square root of Γ / scale².
        variance: The capped variance of each entry.
        scale: The typical standard deviation of an equation's residual.
        is_stiff: Whether the variances differ so much that one iteration is inaccurate.
        options: The settings of the factorization, which refinement uses too.
    """

    whitener: Whitener
    variance: Float[Array, "#slots variables"]
    scale: Float[Array, ""]
    is_stiff: Bool[Array, ""]
    options: ProjectionOptions


class Projection(NamedTuple):
    """The squared misfit, the correction x = ŵ − w, and the Lagrange multipliers λ."""

    cost: Float[Array, ""]
    correction: Series
    multipliers: EquationValues


class _CapSearchState(NamedTuple):
    cap_index: Int[Array, ""]
    is_final: Bool[Array, ""]
    projection: Projection
    factor: ProjectionFactor
    is_running: Bool[Array, ""]


class _RefinementState(NamedTuple):
    """`dual_term` is V (Gᵀλ − force). With time-invariant weights it is −x, and is not stored."""

    iteration: Float[Array, ""]
    projection: Projection
    dual_term: Array | None
    converged: Bool[Array, ""]


def project_on_behavior(
    rows: KernelRows, data: WeightedData, options: ProjectionOptions = DEFAULT_PROJECTION_OPTIONS
) -> tuple[Projection, ProjectionFactor]:
    """Return `solve_projection`, with derivatives in the rows, the values and the weights."""
    projection, factor = solve_projection(*lax.stop_gradient((rows, data)), options)
    return differentiate_projection(projection, rows, data, factor), factor


def differentiate_projection(
    projection: Projection, rows: KernelRows, data: WeightedData, factor: ProjectionFactor
) -> Projection:
    """Return a result of `solve_projection`, with derivatives in `rows` and `data`."""
    return attach_tangent(_compute_tangent, projection, (rows, data, factor))


def solve_projection(
    rows: KernelRows, data: WeightedData, options: ProjectionOptions = DEFAULT_PROJECTION_OPTIONS
) -> tuple[Projection, ProjectionFactor]:
    """Project the data, without derivatives, and return the factorization too."""
    compute_residuals = create_residual_function(rows, data)

    def solve_with_cap(cap: Array | float) -> tuple[Projection, ProjectionFactor, Array]:
        factor = _factorize_projection(rows, data, cap, options)
        projection, converged = refine_projection(
            data, factor, lambda x: compute_residuals(data.values.reshape(x.shape) + x)
        )
        return projection, factor, converged

    if data.tree.time_invariant:
        projection, factor, _ = solve_with_cap(options.std_caps[-1])
        return projection, factor
    # Traced once, for its shapes and for the loop.
    solve_with_cap = jax.jit(solve_with_cap, inline=True)

    def try_cap(state: _CapSearchState) -> _CapSearchState:
        """Raise the cap while refinement is slow. If rounding dominates, lower it and stop."""
        cap_index = state.cap_index
        projection, factor, converged = solve_with_cap(jnp.array(options.std_caps)[cap_index])
        violation_cost = projection.cost - data.compute_cost(projection.correction)
        rounding = 10 * options.rounding_level * jnp.sqrt(projection.cost * data.compute_energy())
        is_accurate = jnp.abs(violation_cost) <= options.cap_tolerance * projection.cost + rounding
        is_capped = jnp.any(factor.variance < data.std**2)
        may_retry = ~state.is_final & ~converged
        decrease = may_retry & ~is_accurate & (cap_index > 0)
        increase = may_retry & is_accurate & is_capped & (cap_index < len(options.std_caps) - 1)
        next_index = cap_index + increase.astype(jnp.int32) - decrease.astype(jnp.int32)
        return _CapSearchState(next_index, decrease, projection, factor, increase | decrease)

    projection, factor, _ = create_zeros_like_result(solve_with_cap, jnp.float64(0))
    initial_state = _CapSearchState(
        jnp.int32(options.initial_cap_index), jnp.bool(False), projection, factor, jnp.bool(True)
    )
    final_state = lax.while_loop(lambda state: state.is_running, try_cap, initial_state)
    return final_state.projection, final_state.factor


def compute_misfit_norm(cost: Array, data: WeightedData, correction: Series) -> Float[Array, ""]:
    """Return the misfit from a cost, with a derivative of zero and not NaN at a perfect fit."""
    # The slack of equations among exact values is a penalty for the search, and not a misfit.
    penalty = jnp.where(data.is_overconstrained(), cost - data.compute_cost(correction), 0)
    cost -= lax.stop_gradient(penalty)
    return jnp.where(cost <= 0, 0, jnp.sqrt(jnp.where(cost <= 0, 1, cost)))


def _factorize_projection(
    rows: KernelRows, data: WeightedData, cap: Array | float, options: ProjectionOptions
) -> ProjectionFactor:
    tree, variable_count = data.tree, data.variable_count
    coefficients, _ = split_rows(rows, data.window_size)
    gains = jnp.sqrt(jnp.sum(coefficients.reshape(-1, variable_count) ** 2, axis=0))
    # p equations are satisfied by the p noisiest variables, so the last of those sets the scale.
    noise_levels = gains * data.typical_std
    noisier_counts = jnp.sum(noise_levels[None, :] > noise_levels[:, None], axis=1)
    is_dominant = (noise_levels > 0) & (noisier_counts < len(rows))
    min_dominant_level = jnp.min(jnp.where(is_dominant, noise_levels, jnp.inf))
    scale = jnp.where(is_dominant.any(), min_dominant_level, gains.max())
    reference_std = jnp.where(gains > 0, scale / gains, 1)[None, :]
    capped_std = jnp.minimum(data.std, cap * reference_std)

    chunk_matrix, relative_std = build_chunk_matrix(rows, data), capped_std / scale
    if tree.time_invariant:
        chunk_matrix = chunk_matrix * relative_std[None]
    else:
        relative_std = relative_std.reshape(-1, 1, tree.chunk_length, variable_count)
        chunk_matrix = chunk_matrix[None] * relative_std
    if len(data.noisy_columns) < variable_count:
        chunk_matrix = chunk_matrix[..., data.noisy_columns]
    slack = jnp.where(data.overconstrained_mask, options.overconstrained_slack, options.min_slack)
    whitener = build_whitener(chunk_matrix.reshape(*chunk_matrix.shape[:-2], -1), slack, tree)
    has_large_std = jnp.any(capped_std > options.stiffness_ratio * reference_std)
    is_stiff = has_large_std | data.is_overconstrained()
    return ProjectionFactor(whitener, capped_std**2, scale, is_stiff, options)


def refine_projection(
    data: WeightedData,
    factor: ProjectionFactor,
    compute_residuals: ResidualFunction,
    force: Series | None = None,
    initial_correction: Series | None = None,
) -> tuple[Projection, Bool[Array, ""]]:
    """Solve W x + Gᵀλ = force and compute_residuals(x) = 0, which is G x plus a constant.

    Entries that this leaves undetermined stay as close to `initial_correction` as possible. Also
    return whether the refinement converged.
    """
    options, time_invariant = factor.options, data.tree.time_invariant
    chunk_length = data.tree.chunk_length

    def flatten_chunks(array: Array) -> Array:
        """Return one long row for each chunk, which vectorizes better than one for each sample."""
        if len(array) == 1:
            return jnp.tile(array, chunk_length)
        return array.reshape(-1, chunk_length * array.shape[1])

    variance, weights = flatten_chunks(factor.variance), flatten_chunks(data.weights)
    capped_weights = jnp.where(variance > 0, 1 / variance, 0)
    # The fraction of its previous correction that a capped entry retains at no cost.
    is_capped = variance < flatten_chunks(data.std) ** 2
    retention = jnp.where(is_capped, 1 - variance * weights, 0)
    cost_floor = 0 if time_invariant else options.rounding_level**2 * data.compute_energy()
    # These zeros depend on the factor, or XLA would start a second thread to write them.
    zero = 0 * factor.scale
    zeros = jnp.full_like(flatten_chunks(data.values), zero)
    force_term = zeros if force is None else variance * flatten_chunks(force)

    def iterate(state: _RefinementState) -> _RefinementState:
        previous_x, dual_term = state.projection.correction, state.dual_term
        x = previous_x if dual_term is None else retention * previous_x - dual_term
        z, apply_transpose = jax.vjp(compute_residuals, x)
        whitened, whiten_transpose = jax.vjp(lambda z: whiten_residuals(factor.whitener, z), z)
        multiplier_step = whiten_transpose(whitened)[0] * factor.scale**-2
        (gradient_step,) = apply_transpose(multiplier_step)
        x = x - variance * gradient_step
        multipliers = state.projection.multipliers + multiplier_step
        dual_term = -x if dual_term is None else dual_term + variance * gradient_step

        # The Lagrangian xᵀW x + 2 λᵀG ŵ, whose error is of second order in those of x and λ.
        primal_cost = jnp.vdot(weights * x, x)
        multiplier_term = dual_term if force is None else dual_term + force_term
        violation_cost = 2 * (jnp.vdot(multipliers, z) - jnp.vdot(multiplier_term, gradient_step))
        has_diverged = violation_cost < -options.divergence_threshold * primal_cost
        cost = primal_cost + jnp.where(has_diverged, -violation_cost, violation_cost)

        if time_invariant:
            step_cost = jnp.vdot(multiplier_step, z)
        else:
            step_cost = jnp.sum(capped_weights * (x - previous_x) ** 2)
        error = jnp.where(factor.is_stiff, step_cost, jnp.abs(violation_cost))
        return _RefinementState(
            state.iteration + 1,
            Projection(cost, x, multipliers),
            dual_term=None if time_invariant else dual_term,
            converged=error <= options.tolerance * primal_cost + cost_floor,
        )

    def is_running(state: _RefinementState) -> Array:
        return ~state.converged & (state.iteration < options.max_iterations)

    if time_invariant:
        initial_x, initial_dual_term = force_term, None
    else:
        initial_x = zeros if initial_correction is None else flatten_chunks(initial_correction)
        initial_dual_term = -force_term
    initial = Projection(zero, initial_x, jnp.full(factor.whitener.active_mask.shape, zero))
    final_state = lax.while_loop(
        is_running, iterate, _RefinementState(zero, initial, initial_dual_term, zero > 0)
    )
    correction = final_state.projection.correction.reshape(data.values.shape)
    return final_state.projection._replace(correction=correction), final_state.converged


def _compute_tangent(
    projection: Projection,
    primals: tuple[KernelRows, WeightedData, ProjectionFactor],
    tangents: tuple[KernelRows, WeightedData, ProjectionFactor],
) -> Projection:
    """Differentiate the optimality conditions, and solve them with the same factorization."""
    rows, data, factor = primals
    rows_tangent, data_tangent, _ = tangents
    _, x, multipliers = projection
    active_mask = factor.whitener.active_mask.astype(float)
    noisy_mask = (factor.variance > 0).astype(float)
    _, unflatten = ravel_pytree((x, multipliers))

    def evaluate_conditions(
        rows: KernelRows, data: WeightedData, values: Series, x: Series, multipliers: Array
    ) -> tuple[Array, tuple[Series, EquationValues]]:
        """Return the Lagrangian, and the residuals of stationarity and of feasibility."""
        z, apply_transpose = jax.vjp(create_residual_function(rows, data), values + x)
        lagrangian = data.compute_cost(x) + 2 * jnp.sum(multipliers * z * active_mask)
        (constraint_gradient,) = apply_transpose(multipliers * active_mask)
        stationarity = noisy_mask * (data.weights * x + constraint_gradient)
        return lagrangian, (stationarity, z * active_mask)

    def apply_kkt_matrix(vector: Array) -> Array:
        coefficients = rows[:, : data.window_size]
        _, residuals = evaluate_conditions(coefficients, data, 0 * x, *unflatten(vector))
        return ravel_pytree(residuals)[0]

    def solve_kkt_system(_: Callable[[Array], Array], vector: Array) -> Array:
        force, target = unflatten(vector)
        apply_constraints = create_homogeneous_operator(rows, data)
        solution, _converged = refine_projection(
            data, factor, lambda x: apply_constraints(x) - target, force
        )
        return ravel_pytree((solution.correction, solution.multipliers))[0]

    _, (cost_tangent, residual_tangents) = jax.jvp(
        lambda rows, data: evaluate_conditions(rows, data, data.values, x, multipliers),
        (rows, data),
        (rows_tangent, data_tangent),
    )
    right_side = -ravel_pytree(residual_tangents)[0]
    step = lax.custom_linear_solve(apply_kkt_matrix, right_side, solve_kkt_system, symmetric=True)
    return Projection(cost_tangent, *unflatten(step))
