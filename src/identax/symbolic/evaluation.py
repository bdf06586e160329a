"""Evaluation of expression programs in JAX."""

import collections
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from identax.common.types import NumericArray
from identax.symbolic.graph import ARITHMETIC, LEAVES, Program
from identax.symbolic.overflow import SCALING_FUNCTIONS, prevent_overflow

# The largest exponent for `lax.integer_pow`, which compiles to one squaring for each bit.
MAX_INTEGER_POWER = 2**20

# The values of one group of symbols.
GroupValues = ArrayLike | Sequence[ArrayLike]


def _compute_power(base: Array, exponent: Array) -> Array:
    """Return a power whose derivatives are finite at base 0, as a zero initial state requires."""
    is_zero = base == 0
    value_at_zero = jnp.where(exponent == 1, base, lax.stop_gradient(0.0**exponent))
    return jnp.where(is_zero, value_at_zero, jnp.where(is_zero, 1.0, base) ** exponent)


def _compute_square_root(x: Array) -> Array:
    """Return a square root whose derivative at 0 is 0."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


_NUMPY_FUNCTION_NAMES = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "abs", "sign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _NUMPY_FUNCTION_NAMES},
    "sqrt": _compute_square_root,
    "pow": _compute_power,
    "erf": lax.erf,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "where": lambda condition, if_true, if_false: jnp.where(condition != 0, if_true, if_false),
}
ARGUMENT_COUNTS = {"pow": 2, "atan2": 2, "min": 2, "max": 2, "where": 3}
# A comparison is 1 if it is true, and otherwise 0.
_COMPARISONS: dict[str, Callable[..., Array]] = {
    "gt": lambda left, right: (left > right).astype(float),
    "ge": lambda left, right: (left >= right).astype(float),
}


def evaluate_program(program: Program, *groups: GroupValues) -> Float[Array, " roots"]:
    """Return the values of a program's roots, given a vector for each group of its symbols."""
    return evaluate_as_written(prevent_overflow(program), *groups)


def evaluate_as_written(
    program: Program, *groups: GroupValues, max_scalar_nodes: int = 120
) -> Float[Array, " roots"]:
    """Evaluate a program like `evaluate_program`, without the rewriting that prevents overflow.

    A program with more than `max_scalar_nodes` nodes is vectorized by level, so that its
    compilation time does not grow with its width.
    """
    if not program.roots:
        return jnp.zeros(0)
    vectors = [jnp.atleast_1d(jnp.asarray(group, float)) for group in groups]
    has_operations = any(node[0] not in LEAVES for node in program.nodes)
    if has_operations and len(program.nodes) <= max_scalar_nodes:
        return _evaluate_by_node(program, vectors)
    return _evaluate_by_level(program, vectors)


def get_function(operation: str | int) -> Callable[..., Array]:
    """Return the JAX function for an operation. An integer is the exponent of a power."""
    if isinstance(operation, int):
        return partial(lax.integer_pow, y=operation)
    return (ARITHMETIC | SCALING_FUNCTIONS | _COMPARISONS | FUNCTIONS)[operation]


def _evaluate_by_node(program: Program, vectors: list[Array]) -> Array:
    """Run one scalar operation for each node."""
    symbol_locations = {
        name: (vector, index)
        for names, vector in zip(program.groups, vectors, strict=True)
        for index, name in enumerate(names)
    }
    values: list[Array | float] = []
    for index, node in enumerate(program.nodes):
        if node[0] == "symbol":
            values.append(lax.index_in_dim(*symbol_locations[node[1]], keepdims=False))
        elif node[0] == "number":
            values.append(_convert_to_float(node[1]))
        else:
            operation, args = _decode_operation(program, index)
            values.append(get_function(operation)(*(jnp.asarray(values[arg]) for arg in args)))
    return jnp.stack([values[root] for root in program.roots])


def _evaluate_by_level(program: Program, vectors: list[Array]) -> Array:
    """Run all the nodes that have the same depth and operation as one array operation."""
    symbol_locations = {
        name: (group_index, index)
        for group_index, names in enumerate(program.groups)
        for index, name in enumerate(names)
    }
    # The value of node k is arrays[array_indices[k]][entry_indices[k]].
    array_indices, entry_indices = np.zeros((2, len(program.nodes)), int)
    numbers, depths, levels = [], [0] * len(program.nodes), collections.defaultdict(list)
    for index, node in enumerate(program.nodes):
        if node[0] == "symbol":
            array_indices[index], entry_indices[index] = symbol_locations[node[1]]
        elif node[0] == "number":
            array_indices[index], entry_indices[index] = len(vectors), len(numbers)
            numbers.append(_convert_to_float(node[1]))
        else:
            operation, args = _decode_operation(program, index)
            depths[index] = 1 + max(depths[arg] for arg in args)
            levels[depths[index], operation].append((index, *args))
    arrays: list[NumericArray] = [*vectors, np.array(numbers)]

    def gather_values(node_indices: np.ndarray) -> Array:
        sources, source_indices = np.unique(array_indices[node_indices], return_inverse=True)
        offsets = np.cumsum([0, *(len(arrays[source]) for source in sources)])
        concatenated = jnp.concatenate([arrays[source] for source in sources])
        flat_indices = offsets[source_indices] + entry_indices[node_indices]
        return concatenated.at[flat_indices].get(mode="promise_in_bounds")

    for depth, operation in sorted(levels, key=lambda level: level[0]):
        node_indices, *operand_indices = np.array(levels[depth, operation]).T
        arrays.append(get_function(operation)(*map(gather_values, operand_indices)))
        array_indices[node_indices] = len(arrays) - 1
        entry_indices[node_indices] = np.arange(len(node_indices))
    return gather_values(np.array(program.roots))


def _decode_operation(program: Program, index: int) -> tuple[str | int, list[int]]:
    """Return a node's operation and operands. For an integer power, the first is the exponent."""
    operation, *args = program.nodes[index]
    last_kind, exponent = program.nodes[args[-1]][:2]
    is_integer_power = operation == "pow" and last_kind == "number" and exponent.denominator == 1
    if is_integer_power and abs(exponent) <= MAX_INTEGER_POWER:
        return int(exponent), args[:1]
    return operation, args


def _convert_to_float(number: Fraction) -> float:
    if abs(number) <= sys.float_info.max:
        return float(number)
    return np.inf if number > 0 else -np.inf
