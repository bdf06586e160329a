"""The operations in a jaxpr that can switch or peak, with their values at one point."""

import enum
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from identax._jax.internals import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, eval_jaxpr
from identax._jax.jaxprs import iterate_equations
from identax.ode.inspection import (
    JUMP_OPERATIONS,
    evaluate_equations,
    get_primitive_name,
    get_shape,
    has_real_operand,
    is_truncation,
    iterate_nested_equations,
)

_COMPARISONS = {"lt", "le", "gt", "ge", "min", "max"}
_SIGN_TESTS = {"abs", "sign"}
_ROUNDINGS = {"floor", "ceil", "round"}
_INDEXING = {"argmax", "argmin", "searchsorted"}
# Smooth functions that form an edge where their argument is zero, or a pulse at its extremum.
_SATURATING = {"exp", "exp2", "expm1", "logistic", "tanh", "erf", "erfc", "cosh", "pow"}
_PERIODIC = {"sin", "cos"}
SWITCHING_OPERATIONS = (
    _COMPARISONS | _SIGN_TESTS | _ROUNDINGS | _INDEXING | _SATURATING | {"rem", "clamp"}
)


class Dependence(enum.Flag):
    """What a variable is a function of."""

    NONE = 0
    TIME = enum.auto()
    STATE = enum.auto()
    # The result of a sine or cosine.
    PERIODIC = enum.auto()
    # The result of a remainder or a rounding.
    WRAPPED = enum.auto()
    # A loop carry, as in a root finder. Its comparisons flip erratically.
    ITERATE = enum.auto()
    # A value that has a sensitivity.
    UNKNOWN = enum.auto()


class SwitchKind(enum.Enum):
    """How the result of an operation depends on `Switch.argument`."""

    # It has a jump or a kink where the argument is zero.
    THRESHOLD = enum.auto()
    # It is smooth, and changes over a few units of the argument.
    SATURATION = enum.auto()
    # It has the period 2π.
    PHASE = enum.auto()
    # These two jump where the argument is an integer.
    REMAINDER = enum.auto()
    ROUNDING = enum.auto()
    # It is an integer, such as a row of a table or an iteration count.
    INDEX = enum.auto()


class Switch(eqx.Module):
    """One operation at one point.

    Attributes:
        argument: The continuous value that determines the branch.
        branch: The branch that the operation takes, as a whole number in the shape of `argument`.
        distance: A smooth function that is zero at the nearest jump, or None if the operation is
            continuous.
    """

    kind: SwitchKind = eqx.field(static=True)
    dependence: Dependence = eqx.field(static=True)
    argument: Array
    branch: Array
    distance: Array | None = None


def collect_switches(
    closed: ClosedJaxpr, args: Sequence[Array], dependences: Sequence[Dependence]
) -> list[Switch]:
    """Return the switches that depend on the time, or on the state if no argument is the time."""
    tracked = Dependence.TIME if Dependence.TIME in dependences else Dependence.STATE
    return _SwitchCollector(tracked).collect(closed, args, dependences)


def may_switch(jaxpr: Jaxpr) -> bool:
    """Return whether a jaxpr has an operation that can switch, whatever its arguments."""
    return any(
        has_real_operand(equation)
        and (get_primitive_name(equation) in SWITCHING_OPERATIONS or is_truncation(equation))
        for equation in iterate_equations(jaxpr)
    )


def compute_time_counters(switches: Sequence[Switch]) -> Float[Array, " counters"]:
    """Return the branches, weighted as `Modes.counters` specifies."""
    counters = []
    for switch in switches:
        depends_on_state = Dependence.STATE in switch.dependence
        if switch.kind is SwitchKind.PHASE or (
            switch.kind is SwitchKind.SATURATION and depends_on_state
        ):
            continue
        weight = 1.0 if depends_on_state and switch.kind is not SwitchKind.REMAINDER else 2.0
        counters.append(weight * switch.branch)
    return jnp.nan_to_num(concatenate_raveled(counters), posinf=0)


def concatenate_raveled(arrays: Sequence[Array]) -> Float[Array, " entries"]:
    return jnp.concatenate([jnp.zeros(0), *(array.ravel().astype(float) for array in arrays)])


class _SwitchCollector:
    """Evaluates a jaxpr, with its calls, branches and loops, for the switches in `tracked`."""

    def __init__(self, tracked: Dependence) -> None:
        self.tracked = tracked

    def collect(
        self,
        function: ClosedJaxpr | Jaxpr,
        args: Sequence[Array],
        dependences: Sequence[Dependence],
    ) -> list[Switch]:
        closed = function if isinstance(function, ClosedJaxpr) else ClosedJaxpr(function, [])
        known = self._propagate(closed.jaxpr, dependences)
        equations = [
            equation
            for equation in closed.jaxpr.eqns
            if self.tracked in _get_dependence(known, equation.invars) and _is_relevant(equation)
        ]
        switches = []
        for equation, operands, results in evaluate_equations(closed, args, equations):
            operand_dependences = [_get_dependence(known, [atom]) for atom in equation.invars]
            switches += self._visit(equation, operands, results, operand_dependences)
        return switches

    def _visit(
        self,
        equation: JaxprEqn,
        operands: list[Array],
        results: list[Array],
        dependences: list[Dependence],
    ) -> list[Switch]:
        name, params = get_primitive_name(equation), equation.params
        if name == "cond":
            return [
                switch
                for branch in params["branches"]
                for switch in self.collect(branch, operands[1:], dependences[1:])
            ]
        if name == "scan":
            return self._visit_scan(equation, operands, dependences)
        if name == "while":
            return self._visit_while(equation, operands, dependences)
        callee = params.get("jaxpr", params.get("call_jaxpr"))
        if callee is not None and name != "searchsorted":
            is_call = len(getattr(callee, "jaxpr", callee).invars) == len(operands)
            return self.collect(callee, operands, dependences) if is_call else []
        dependence = _merge_dependences(dependences)
        if not results or not has_real_operand(equation) or Dependence.ITERATE in dependence:
            return []
        if name == "pow" and self.tracked not in dependences[1]:
            return []
        return _create_switches(equation, operands, results[0], dependence)

    def _visit_scan(
        self, equation: JaxprEqn, operands: list[Array], dependences: list[Dependence]
    ) -> list[Switch]:
        body = equation.params["jaxpr"]
        # Scanned inputs and stacked outputs have one more axis outside the body than inside.
        carry_count = _count_equal_ranks(equation.outvars, body.jaxpr.outvars)
        carry_end = _count_equal_ranks(equation.invars, body.jaxpr.invars)
        carry = slice(carry_end - carry_count, carry_end)
        dependences = self._propagate_loop(body.jaxpr, dependences, carry)

        def iterate(carried: list[Array], row: list[Array]) -> tuple[list[Array], list[Switch]]:
            args = [*operands[: carry.start], *carried, *row]
            updated = eval_jaxpr(body.jaxpr, body.consts, *args)[:carry_count]
            return updated, self.collect(body, args, dependences)

        options = {name: equation.params[name] for name in ("length", "reverse")}
        return lax.scan(iterate, operands[carry], operands[carry_end:], **options)[1]

    def _visit_while(
        self, equation: JaxprEqn, operands: list[Array], dependences: list[Dependence]
    ) -> list[Switch]:
        """Return the iteration count and a weighted sum of each counter over the iterations."""
        condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        body_start, constant_count = (
            equation.params["cond_nconsts"],
            equation.params["body_nconsts"],
        )
        carry = slice(constant_count, None)
        condition_constants, body_operands = operands[:body_start], operands[body_start:]
        body_dependences = self._propagate_loop(body.jaxpr, dependences[body_start:], carry)
        known = self._propagate(
            condition.jaxpr, [*dependences[:body_start], *body_dependences[carry]]
        )
        condition_dependence = _get_dependence(known, condition.jaxpr.outvars)
        if self.tracked is Dependence.STATE or Dependence.STATE in condition_dependence:
            return []

        def compute_counters(carried: list[Array]) -> Array:
            args = [*body_operands[:constant_count], *carried]
            return compute_time_counters(self.collect(body, args, body_dependences))

        def is_running(state: tuple[list[Array], Array, Array]) -> Array:
            carried, _, _ = state
            return eval_jaxpr(condition.jaxpr, condition.consts, *condition_constants, *carried)[0]

        def iterate(state: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
            carried, count, sums = state
            updated = eval_jaxpr(body.jaxpr, body.consts, *body_operands[:constant_count], *carried)
            return updated, count + 1, sums + (count + 1) * compute_counters(carried)

        sums = jnp.zeros(jax.eval_shape(compute_counters, body_operands[carry]).shape)
        initial = body_operands[carry], jnp.zeros(()), sums
        _, count, sums = lax.while_loop(is_running, iterate, initial)
        dependence = _merge_dependences(dependences) & (Dependence.TIME | Dependence.PERIODIC)
        # The sums already have their weights, which `compute_time_counters` doubles.
        return [Switch(SwitchKind.INDEX, dependence, x, x) for x in (count, sums / 2)]

    def _propagate(
        self, jaxpr: Jaxpr, dependences: Sequence[Dependence]
    ) -> dict[object, Dependence]:
        """Return the dependence of each variable of a jaxpr, given those of its inputs."""
        known: dict[object, Dependence] = dict(zip(jaxpr.invars, dependences, strict=True))
        for equation in jaxpr.eqns:
            dependence = _get_dependence(known, equation.invars)
            if self.tracked in dependence:
                names = {nested.primitive.name for nested in iterate_nested_equations(equation)}
                if names & _PERIODIC:
                    dependence |= Dependence.PERIODIC
                if names & (_ROUNDINGS | {"rem"}):
                    dependence |= Dependence.WRAPPED
            known.update(dict.fromkeys(equation.outvars, dependence))
        return known

    def _propagate_loop(
        self, body: Jaxpr, dependences: Sequence[Dependence], carry: slice
    ) -> list[Dependence]:
        """Return the dependences of a loop body's inputs after any number of iterations."""
        current = list(dependences)
        while True:
            known, updated = self._propagate(body, current), list(current)
            for index, result in zip(range(len(current))[carry], body.outvars, strict=False):
                dependence = _get_dependence(known, [result])
                if self.tracked in dependence:
                    dependence |= Dependence.ITERATE
                updated[index] |= dependence
            if updated == current:
                return current
            current = updated


def _create_switches(
    equation: JaxprEqn, operands: list[Array], result: Array, dependence: Dependence
) -> list[Switch]:
    """Return the switches of a primitive that `_is_relevant`."""
    name = get_primitive_name(equation)
    if name == "rem":
        quotient = operands[0] / operands[1]
        distance = quotient - jnp.round(quotient)
        return [Switch(SwitchKind.REMAINDER, dependence, quotient, jnp.floor(quotient), distance)]
    if name in _ROUNDINGS:
        argument = operands[0] + 0.5 if name == "round" else operands[0]
        distance = argument - jnp.round(argument)
        return [Switch(SwitchKind.ROUNDING, dependence, argument, result, distance)]
    if name in _INDEXING or is_truncation(equation):
        index = result.astype(float)
        argument = operands[-1] if operands[-1].shape == index.shape else index
        distance = _compute_index_distance(equation, operands, result)
        return [Switch(SwitchKind.INDEX, dependence, argument, index, distance)]

    kind, arguments = SwitchKind.THRESHOLD, operands
    if name in _COMPARISONS:
        arguments = [operands[0] - operands[1]]
    elif name == "clamp":
        arguments = [operands[1] - operands[0], operands[1] - operands[2]]
    elif name == "pow":
        base, exponent = (operand.astype(float) for operand in operands)
        kind, arguments = SwitchKind.SATURATION, [exponent * jnp.log(jnp.where(base > 0, base, 1))]
    elif name in _SATURATING:
        kind = SwitchKind.SATURATION
    elif name in _PERIODIC:
        kind = SwitchKind.PHASE
    is_jump = name in JUMP_OPERATIONS
    return [
        Switch(kind, dependence, x, (x > 0).astype(float), x if is_jump else None)
        for x in arguments
    ]


def _compute_index_distance(equation: JaxprEqn, operands: list[Array], index: Array) -> Array:
    """Return `Switch.distance` for an operation with an integer result."""
    name = get_primitive_name(equation)
    if name == "searchsorted":
        grid, values = operands[0].astype(float), operands[-1].astype(float)
        below, above = (values - grid[jnp.clip(index + k, 0, len(grid) - 1)] for k in (-1, 0))
        return jnp.where(jnp.abs(below) < jnp.abs(above), below, above)
    if name in ("argmax", "argmin"):
        values = jnp.moveaxis(operands[0], equation.params["axes"][0], -1)
        ranks = jnp.argsort(values if name == "argmin" else -values)
        # In the order of their indices, the best two entries have a difference that changes sign.
        best = jnp.take_along_axis(values, jnp.sort(ranks[..., :2]), -1)
        return best[..., 0] - best[..., -1]
    return operands[0] - jnp.round(operands[0])


def _is_relevant(equation: JaxprEqn) -> bool:
    """Return whether an equation, or one nested in it, can contribute a switch."""
    return any(
        get_primitive_name(nested) in SWITCHING_OPERATIONS | _PERIODIC or is_truncation(nested)
        for nested in iterate_nested_equations(equation)
    )


def _get_dependence(known: dict[object, Dependence], atoms: Sequence[object]) -> Dependence:
    variables = (atom for atom in atoms if not isinstance(atom, Literal))
    return _merge_dependences([known.get(variable, Dependence.NONE) for variable in variables])


def _merge_dependences(dependences: Sequence[Dependence]) -> Dependence:
    union = Dependence.NONE
    for dependence in dependences:
        union |= dependence
    return union


def _count_equal_ranks(outer_atoms: Sequence[object], inner_atoms: Sequence[object]) -> int:
    return sum(
        len(get_shape(outer)) == len(get_shape(inner))
        for outer, inner in zip(outer_atoms, inner_atoms, strict=True)
    )
