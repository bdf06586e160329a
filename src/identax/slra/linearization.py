"""The Gauss–Newton model of the squared misfit, in the directions of a chart.

Let Z be the derivative of the equations G(R) ŵ in the kernel, with ŵ held fixed. Then Zᵀλ is
exactly half the gradient, and the whitened Z is Kaufman's Jacobian for variable projection.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from identax.lti.kernel import Chart, build_hankel, evaluate_equations
from identax.optimize.quadratic_model import QuadraticModel, build_from_normal_equations
from identax.slra.elimination_tree import count_blocks
from identax.slra.prior_projection import apply_prior, compute_prior_cost, estimate_noise_variance
from identax.slra.projection import Projection, ProjectionFactor, solve_projection
from identax.slra.weighted_data import Series, WeightedData
from identax.slra.whitening import Whitener, eliminate_interiors, whiten_separators


class _InteriorSums(NamedTuple):
    """Zᵀλ, the Gram matrix of the Jacobian's interior rows, and Z at each chunk's boundary."""

    gradient: Float[Array, " parameters"]
    gram: Float[Array, "parameters parameters"]
    boundary: Float[Array, "chunks boundary parameters"]


class MisfitSolution(NamedTuple):
    """The correction ŵ − w, and the fields of `NoiseEstimate` if the data have an input prior."""

    correction: Series
    noise_variance: Float[Array, ""] | None = None
    is_prior_active: Bool[Array, ""] | None = None


def linearize_misfit(
    chart: Chart, data: WeightedData, use_prior: Array | bool = True
) -> tuple[QuadraticModel, MisfitSolution]:
    """Return the quadratic model of the cost at the chart's kernel, and the closest trajectory.

    If `use_prior` is false, the missing inputs are unconstrained.
    """
    if data.input_prior is None:
        projection, factor = solve_projection(chart.rows, data)
        model = _linearize_projection(chart, data, projection, factor)
        return model, MisfitSolution(projection.correction)

    variance, is_active, projection, factor = estimate_noise_variance(chart.rows, data, use_prior)
    model = _linearize_projection(chart, apply_prior(data, variance), projection, factor)
    # The cost is stationary in the noise variance, so its gradient is the projection's, scaled.
    cost, penalty_factor, correction = compute_prior_cost(data, variance, projection)
    scaled_model = model._replace(
        cost=cost,
        gradient=penalty_factor * model.gradient,
        factor=jnp.sqrt(penalty_factor) * model.factor,
        noise=penalty_factor * model.noise,
    )
    return scaled_model, MisfitSolution(correction, variance, is_active)


def _linearize_projection(
    chart: Chart,
    data: WeightedData,
    projection: Projection,
    factor: ProjectionFactor,
    max_squared_gain: float = 1e8,
) -> QuadraticModel:
    """Return the quadratic model of `projection.cost`.

    Whitening over a span of samples has a gain of up to about span^lag. The levels of the tree
    where that exceeds `max_squared_gain` are too ill-conditioned for the Gram matrix, and enter a
    QR factorization instead.
    """
    tree = data.tree
    sums = _accumulate_interiors(chart, data, projection, factor.whitener)

    level_rows = whiten_separators(factor.whitener, sums.boundary)
    group_sizes = [float(level.child_patterns.shape[1]) for level in tree.levels]
    spans = tree.chunk_length * np.cumprod(group_sizes)
    squared_level_count = int(np.sum(tree.lag * np.log(spans) < np.log(max_squared_gain)))
    gram = sums.gram + sum(rows.T @ rows for rows in level_rows[:squared_level_count])

    # Rounding each equation, whose terms are about 1, changes the cost by up to this much.
    multipliers = projection.multipliers
    multiplier_bound = jnp.sqrt(jnp.vdot(multipliers, multipliers) * multipliers.size)
    rounding_error = 4 * jnp.finfo(float).eps * multiplier_bound
    model = build_from_normal_equations(
        projection.cost, sums.gradient, gram, level_rows[squared_level_count:], rounding_error
    )
    return model._replace(factor=model.factor / factor.scale)


def _accumulate_interiors(
    chart: Chart,
    data: WeightedData,
    projection: Projection,
    whitener: Whitener,
    min_block_entries: int = 2**17,
) -> _InteriorSums:
    """Form and square the Jacobian in blocks of `min_block_entries` or more, and never whole."""
    tree, multipliers = data.tree, projection.multipliers
    chunk_count, chunk_length = len(multipliers), tree.chunk_length
    output_count, direction_count, _ = chart.directions.shape
    parameter_count = output_count * direction_count
    block_count = count_blocks(chunk_count, multipliers.size * parameter_count / min_block_entries)
    block_chunks = chunk_count // block_count
    block_slots = block_chunks * chunk_length
    trajectory = jnp.pad(data.values + projection.correction, ((0, tree.lag), (0, 0)))

    # The index among a chunk's owned equations, by row and by first sample.
    owned = tree.owned_equations
    equation_indices = np.argsort(owned.row * chunk_length + owned.first_sample)
    equation_indices = equation_indices.reshape(output_count, chunk_length)
    separator_selector = np.eye(equation_indices.size)[equation_indices][..., tree.interior_count :]

    def add_block(block_index: Array | int, sums: _InteriorSums) -> _InteriorSums:
        first_chunk = block_index * block_chunks

        def slice_block(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, first_chunk, block_chunks)

        w = lax.dynamic_slice_in_dim(trajectory, first_chunk * chunk_length, block_slots + tree.lag)
        # An equation depends on its own row alone, so all rows can be perturbed at once. Each
        # column of Z is then zero outside one row's equations, and only those are stored.
        windows = build_hankel(w, tree.lag)
        _, derivative = jax.linearize(lambda rows: evaluate_equations(rows, windows), chart.rows)
        z = jax.vmap(derivative, in_axes=1, out_axes=1)(chart.directions)
        z = z.reshape(output_count, direction_count, block_chunks, chunk_length)

        block_whitener = whitener._replace(active_mask=slice_block(whitener.active_mask))
        if not tree.time_invariant:
            block_whitener = block_whitener._replace(
                interior_inverse=slice_block(whitener.interior_inverse),
                coupling=slice_block(whitener.coupling),
            )
        inverse = jnp.take(block_whitener.interior_inverse, equation_indices, axis=-2, fill_value=0)
        subscripts = "idkt,ite->idke" if tree.time_invariant else "idkt,kite->idke"
        interior = jnp.einsum(subscripts, z, inverse).reshape(parameter_count, block_chunks, -1)
        separator = jnp.einsum("idkt,its->idks", z, separator_selector)
        jacobian, boundary = eliminate_interiors(
            block_whitener, interior, separator.reshape(parameter_count, block_chunks, tree.order)
        )
        jacobian = jacobian.reshape(parameter_count, -1)
        gradient = jnp.einsum("idkt,kit->id", z, slice_block(multipliers)[:, equation_indices])
        return _InteriorSums(
            sums.gradient + gradient.ravel(),
            sums.gram + jacobian @ jacobian.T,
            lax.dynamic_update_slice_in_dim(
                sums.boundary, boundary.transpose(1, 2, 0), first_chunk, axis=0
            ),
        )

    zeros = _InteriorSums(
        jnp.zeros(parameter_count),
        jnp.zeros((parameter_count, parameter_count)),
        jnp.zeros((chunk_count, 2 * tree.order, parameter_count)),
    )
    if block_count == 1:
        return add_block(0, zeros)
    nonempty_block_count = jnp.sum(tree.remaining_samples[::block_chunks] > 0)
    return lax.fori_loop(0, nonempty_block_count, add_block, zeros)
