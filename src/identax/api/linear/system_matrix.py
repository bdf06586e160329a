"""Functions of a model as functions of its matrix [A B; C D]."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from identax.api.linear.model import LinearModel
from identax.common.types import NumericArray
from identax.lti.realization import StateSpace


def replace_system_matrix(model: LinearModel, matrix: NumericArray) -> LinearModel:
    top, bottom = matrix[: model.order], matrix[model.order :]
    blocks = (
        rows[:, columns]
        for rows in (top, bottom)
        for columns in (slice(model.order), slice(model.order, None))
    )
    return eqx.tree_at(lambda x: x._representation, model, StateSpace(*blocks))


@eqx.filter_jit
def compute_matrix_jvps(
    function: Callable[..., NumericArray],
    model: LinearModel,
    matrix: Float[NumericArray, "states_outputs states_inputs"],
    tangents: Float[NumericArray, "tangents states_outputs states_inputs"],
    args: tuple[object, ...],
) -> tuple[Array, Array]:
    """Return `function(model, *args)` at [A B; C D], and its derivative along each tangent."""

    def evaluate_at_matrix(matrix: Array) -> Array:
        return jnp.asarray(function(replace_system_matrix(model, matrix), *args))

    def compute_jvp(tangent: NumericArray) -> tuple[Array, Array]:
        return jax.jvp(evaluate_at_matrix, (matrix,), (tangent,))

    return jax.vmap(compute_jvp, out_axes=(None, 0))(tangents)
