"""What the jaxpr of a model shows: its branches, invalid indices and saturated terms."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from identax._jax.internals import (
    ClosedJaxpr,
    DropVar,
    Jaxpr,
    JaxprEqn,
    Literal,
    eval_jaxpr,
    jaxprs_in_params,
)
from identax._jax.jaxprs import iterate_equations

# Primitives that make a function of real numbers discontinuous, or only non-differentiable.
JUMP_OPERATIONS = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem"}
_KINKS = {"abs", "min", "max", "clamp", "reduce_max", "reduce_min", "cummax", "cummin", "sort"}
BRANCHING_OPERATIONS = JUMP_OPERATIONS | _KINKS | {"argmax", "argmin"}


def _compute_log_ratio(first: Array, second: Array) -> Array:
    return jnp.where(first * second == 0, jnp.nan, jnp.abs(jnp.log(jnp.abs(first / second))))


# The logarithm of the factor by which each primitive attenuates the effect of an operand. An
# exponential does so only in a sum, or by underflow.
_LOG_ATTENUATION: dict[str, Callable[..., Array]] = {
    "exp": lambda x: jnp.abs(x) / 4,
    "expm1": jnp.abs,
    "logistic": jnp.abs,
    "tanh": lambda x: 2 * jnp.abs(x),
    "erf": jnp.square,
    "add": _compute_log_ratio,
    "sub": _compute_log_ratio,
}


def is_piecewise(jaxpr: Jaxpr) -> bool:
    """Return whether a function has branches."""
    return any(
        has_real_operand(equation)
        and (get_primitive_name(equation) in BRANCHING_OPERATIONS or is_truncation(equation))
        for equation in iterate_equations(jaxpr)
    )


def find_index_out_of_range(jaxpr: Jaxpr) -> tuple[int, int] | None:
    """Return a constant index beyond a vector, which JAX would clamp, and the vector's length."""
    # JAX normalizes a negative index with `select_n`.
    constant_indices: dict[object, int] = {
        equation.outvars[0]: int(equation.invars[1].val)
        for equation in jaxpr.eqns
        if get_primitive_name(equation) == "select_n"
        and isinstance(equation.invars[1], Literal)
        and np.asarray(equation.invars[1].val).dtype.kind == "i"
    }
    for equation in jaxpr.eqns:
        if get_primitive_name(equation) == "dynamic_slice" and len(equation.invars) == 2:
            vector, start = equation.invars
            (length,) = get_shape(vector)
            index = int(start.val) if isinstance(start, Literal) else constant_indices.get(start, 0)
            if not -length <= index < length:
                return index, length
    return None


def compute_saturation(function: Callable[[], PyTree]) -> Array:
    """Return the logarithm of the attenuation of a term in each sum, tanh and the like.

    It is NaN for a sum with a zero in it. Operations inside loops are omitted.
    """
    attenuations = [jnp.zeros(0)]

    def visit_jaxpr(closed: ClosedJaxpr, args: list[Array]) -> None:
        equations = [equation for equation in closed.jaxpr.eqns if equation.outvars]
        for equation, operands, results in evaluate_equations(closed, args, equations):
            name = get_primitive_name(equation)
            if results and has_real_operand(equation) and name in _LOG_ATTENUATION:
                attenuations.append(_LOG_ATTENUATION[name](*operands).ravel().astype(float))
            callee = equation.params.get("jaxpr" if name == "jit" else "call_jaxpr")
            if isinstance(callee, ClosedJaxpr):
                visit_jaxpr(callee, operands)

    visit_jaxpr(jax.make_jaxpr(function)(), [])
    return jnp.concatenate(attenuations)


def evaluate_equations(
    closed: ClosedJaxpr, args: Sequence[Array], equations: Sequence[JaxprEqn]
) -> Iterator[tuple[JaxprEqn, list[Array], list[Array]]]:
    """Yield each of a jaxpr's `equations` with the values of its operands and its used results."""
    if not equations:
        return
    results = [[x for x in each.outvars if not isinstance(x, DropVar)] for each in equations]
    atoms = [
        atom
        for equation, variables in zip(equations, results, strict=True)
        for atom in (*equation.invars, *variables)
    ]
    values = iter(eval_jaxpr(closed.jaxpr.replace(outvars=atoms), closed.consts, *args))
    for equation, variables in zip(equations, results, strict=True):
        operands = [jnp.asarray(next(values)) for _ in equation.invars]
        yield equation, operands, [next(values) for _ in variables]


def iterate_nested_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield an equation, and those in its calls, branches and loops."""
    yield equation
    for jaxpr in jaxprs_in_params(equation.params):
        yield from iterate_equations(jaxpr)


def get_primitive_name(equation: JaxprEqn) -> str:
    """Return the name of the primitive. A call of `searchsorted` counts as one."""
    is_search = equation.params.get("name") == "searchsorted"
    return "searchsorted" if is_search else equation.primitive.name


def get_shape(atom: object) -> tuple[int, ...]:
    """Return the shape of a variable or literal of a jaxpr."""
    return getattr(getattr(atom, "aval", None), "shape", ())


def is_truncation(equation: JaxprEqn) -> bool:
    """Return whether an equation converts to an integer or boolean type."""
    is_conversion = get_primitive_name(equation) == "convert_element_type"
    return is_conversion and not jnp.issubdtype(equation.params["new_dtype"], jnp.inexact)


def has_real_operand(equation: JaxprEqn) -> bool:
    dtype = getattr(equation.invars[0].aval, "dtype", int) if equation.invars else int
    return jnp.issubdtype(dtype, jnp.floating)
