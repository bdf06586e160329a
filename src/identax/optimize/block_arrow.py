"""Least squares with shared parameters, and a block of local ones for each group of residuals.

JᵀJ has the shape of an arrow. Eliminating the local parameters makes the cost of a step linear in
the number of groups. A point holds the shared parameters, and then each block.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from identax.optimize.linear_solvers import DenseSolver, StepProposal
from identax.optimize.problem import Problem
from identax.optimize.quadratic_model import QuadraticModel, Scalar


class ArrowEquations(NamedTuple):
    """The nonzero blocks of JᵀJ, with the gradient Jᵀr as a last column.

    Attributes:
        shared: The rows of the shared parameters, in the columns of the shared parameters.
        local: The rows of each block, in the columns of the shared parameters and then its own.
    """

    shared: Float[Array, "shared shared+1"]
    local: Float[Array, "blocks local shared+local+1"]


def build_from_arrow(
    cost: Scalar, equations: ArrowEquations, ridge: float = 1e-12
) -> QuadraticModel:
    """Return the model that `BlockArrowSolver` reads. A parameter with a zero column stays fixed.

    Its gradient and the last rows of its factor's first columns are those of the reduced problem in
    the shared parameters. For each block with the Cholesky factor L, the gradient then holds L⁻¹ g,
    and the factor Lᵀ above the transpose of L⁻¹ times the block's coupling.
    """
    shared_count, local_count = len(equations.shared), equations.local.shape[1]

    def regularize_gram(gram: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(gram.shape[-1]), gram.shape)
        return gram + identity * jnp.where(gram > 0, ridge * gram, 1)

    coupling, local_gram, local_gradient = jnp.split(
        equations.local, [shared_count, shared_count + local_count], axis=2
    )
    local_factor = lax.linalg.cholesky(regularize_gram(local_gram), symmetrize_input=False)
    whitened = solve_triangular(
        local_factor, jnp.concatenate([coupling, local_gradient], axis=2), lower=True
    )
    rows = whitened.reshape(-1, shared_count + 1)
    eliminated = rows[:, :-1].T @ rows
    reduced_gram = regularize_gram(equations.shared[:, :-1]) - eliminated[:, :-1]
    reduced_factor = lax.linalg.cholesky(reduced_gram, symmetrize_input=False).T

    block_columns = jnp.concatenate([local_factor.mT, whitened[..., :-1].mT], axis=1)
    factor = jnp.hstack(
        [jnp.pad(reduced_factor, ((local_count, 0), (0, 0))), jnp.hstack(block_columns)]
    )
    gradient = jnp.concatenate([equations.shared[:, -1] - eliminated[:, -1], rows[:, -1]])
    return QuadraticModel(cost, gradient, factor, jnp.zeros(()))


class BlockArrowSolver(DenseSolver):
    """Damps the shared parameters, and gives each block its best step for theirs.

    The residuals must be linear in the local parameters, which have no bounds.
    """

    shared_count: int = eqx.field(static=True)

    def compute_step(
        self,
        problem: Problem,
        point: PyTree,
        model: QuadraticModel,
        damping: Scalar,
        previous: StepProposal,
    ) -> StepProposal:
        count, local_count = self.shared_count, len(model.factor) - self.shared_count
        bounds = problem.bounds and (problem.bounds[0][:count], problem.bounds[1][:count])
        reduced = model._replace(
            gradient=model.gradient[:count], factor=model.factor[local_count:, :count]
        )
        proposal = super().compute_step(
            dataclasses.replace(problem, bounds=bounds), point[:count], reduced, damping, previous
        )
        blocks = model.factor[:, count:].reshape(len(model.factor), -1, local_count).swapaxes(0, 1)
        local_gradient = model.gradient[count:].reshape(-1, local_count)
        right_side = local_gradient + jnp.einsum(
            "s,bsl->bl", proposal.step, blocks[:, local_count:]
        )
        local_step = -solve_triangular(blocks[:, :local_count], right_side[..., None])
        local_reduction = jnp.sum(local_gradient**2)
        return proposal._replace(
            step=jnp.concatenate([proposal.step, local_step.ravel()]),
            predicted_reduction=proposal.predicted_reduction + local_reduction,
            gauss_newton_reduction=proposal.gauss_newton_reduction + local_reduction,
        )
