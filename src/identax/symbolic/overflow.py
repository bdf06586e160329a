"""Expressions with exponentials and powers, rewritten so that no intermediate value overflows.

For z > 709, 1/(1 + exp(z)) has the derivative ∞/∞, and exp(z)/(1 + exp(z)) has no value. An
expression that contains an exponential or a steep power is therefore also carried as
mantissa × exp(exponent). That form is used where it reaches a denominator, a logarithm, a power, a
saturating function, or a factor that can be exactly zero. The identity holds for any exponent, so
derivatives of every order stay exact, in forward and in reverse mode.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from identax.symbolic.graph import LEAVES, Graph, Program

# The upper bound of an exponent, which prevents ∞ − ∞ for an infinite argument.
MAX_EXPONENT = 1e300
# The logarithm of a value that saturates every function, and whose square is still finite.
SATURATION_EXPONENT = 300.0

_EXPONENTIALS = ("exp", "expm1", "cosh", "sinh")
_SATURATING = ("exp", "expm1", "tanh", "erf", "erfc", "logistic", "atan")
_GATES = ("min", "max", "sign", "abs", "gt", "ge", "where")
_GATE_PRESERVING = ("neg", "add", "sub", "mul", "div", "pow", "sqrt")


def _compute_excess(argument: Array, *, threshold: float = 40.0) -> Array:
    """Return the part of `argument` that moves to the exponent. It has no derivative.

    Beyond `threshold`, expm1, cosh and sinh are multiples of exp to within rounding.
    """
    return lax.stop_gradient(jnp.clip(argument - threshold, 0, MAX_EXPONENT))


def _remove_excess(argument: Array, excess: Array) -> Array:
    return jnp.where(excess < MAX_EXPONENT, argument - excess, 0)


def _compute_power_excess(base: Array, power: Array) -> Array:
    """Return the exponent, of either sign, in the scaled form of base^power."""
    base, power = lax.stop_gradient((base, power))
    logarithm = power * jnp.log(jnp.abs(base))
    is_finite = jnp.isfinite(logarithm)
    return jnp.where(is_finite, jnp.sign(logarithm) * _compute_excess(jnp.abs(logarithm)), 0)


def _compute_base_shift(power: Array, excess: Array) -> Array:
    """Return excess/power, by which the logarithm of the base is reduced."""
    return excess / jnp.where(excess == 0, 1, power)


def _scale_base(base: Array, power: Array, excess: Array) -> Array:
    """Return the base whose power is base^power × exp(−excess)."""
    return base * jnp.exp(-_compute_base_shift(power, excess))


def _regularize_denominator(denominator: Array, power: Array) -> tuple[Array, Array]:
    """Return a nonzero denominator, and whether the power of the quotient is taken as a limit.

    At a zero denominator the limit has derivative 0, except for power 1. There a negligible
    denominator keeps the derivative.
    """
    is_zero = denominator == 0
    offset = jnp.where(power == 1, math.exp(-SATURATION_EXPONENT), 1.0)
    return denominator + jnp.where(is_zero, offset, 0), is_zero & (power != 1)


def _compute_quotient_excess(numerator: Array, denominator: Array, power: Array) -> Array:
    """Return the exponent in the scaled form of (numerator/denominator)^power."""
    denominator, is_limit = _regularize_denominator(denominator, power)
    limit = lax.stop_gradient(power) * math.sqrt(MAX_EXPONENT)
    return jnp.where(is_limit, limit, _compute_power_excess(numerator / denominator, power))


def _scale_quotient(numerator: Array, denominator: Array, power: Array, excess: Array) -> Array:
    """Return `_scale_base` of a quotient, whose own derivative has 1/denominator² in it."""
    denominator, is_limit = _regularize_denominator(denominator, power)
    shift = _compute_base_shift(power, jnp.where(is_limit, 0, excess))
    factor = jnp.exp(jnp.abs(shift))
    scaled_numerator = numerator * jnp.where(shift < 0, factor, 1)
    return scaled_numerator / (denominator * jnp.where(shift > 0, factor, 1))


def _limit_exponent(mantissa: Array, exponent: Array) -> Array:
    """Return the exponent at which a value saturates a function but does not overflow."""
    limit = SATURATION_EXPONENT - jnp.log(jnp.abs(lax.stop_gradient(mantissa)))
    return jnp.minimum(exponent, jnp.maximum(limit, 0))


def _limit_gated_exponent(gate: Array, exponent: Array) -> Array:
    """Return the exponent of a product, finite under exp where the factor `gate` is zero."""
    return jnp.where(gate == 0, jnp.minimum(exponent, SATURATION_EXPONENT), exponent)


SCALING_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "excess": _compute_excess,
    "remove_excess": _remove_excess,
    "power_excess": _compute_power_excess,
    "scale_base": _scale_base,
    "quotient_excess": _compute_quotient_excess,
    "scale_quotient": _scale_quotient,
    "limit_exponent": _limit_exponent,
    "limit_gated_exponent": _limit_gated_exponent,
}


class ScaledForm(NamedTuple):
    """The nodes of mantissa × exp(exponent). The exponent is non-negative unless `is_signed`."""

    mantissa: int
    exponent: int
    is_signed: bool = False


class Operand(NamedTuple):
    """A node of the graph, and what the rewriting rules know about it.

    Attributes:
        scaled: The same value in scaled form, if it can overflow.
        is_varying: Whether it depends on the time, the state or the inputs.
        is_gate: Whether it can be exactly zero on an interval, as max(t − lag, 0) is.
        quotient: The numerator and the denominator, if it is a quotient with a varying denominator.
    """

    value: int
    scaled: ScaledForm | None = None
    is_varying: bool = False
    is_gate: bool = False
    quotient: tuple[int, int] | None = None


class OverflowRewriter:
    """The rewriting rules. They add nodes to `graph`, of which only the used ones cost anything.

    Args:
        graph: The graph that holds the operands.
        max_plain_power: Constant powers up to this magnitude are not scaled, unless the base is a
            quotient with a varying denominator.
    """

    def __init__(self, graph: Graph, max_plain_power: int = 8) -> None:
        self.graph, self.max_plain_power = graph, max_plain_power

    def rewrite_operation(self, operation: str, args: Sequence[Operand], value: int) -> Operand:
        """Return the result of an operation. Its node is the plain `value` if that is safe."""
        first, last = args[0], args[-1]
        is_gate = operation in _GATES or (
            operation in _GATE_PRESERVING and any(arg.is_gate for arg in args)
        )
        is_varying = any(arg.is_varying for arg in args)
        if self.graph.get_number(value) is not None:
            return Operand(value)
        value, scaled = self._apply_rules(operation, args, value)
        is_quotient = operation == "div" and last.is_varying and last.scaled is None
        quotient = (first.value, last.value) if is_quotient else None
        return Operand(value, scaled, is_varying, is_gate, quotient)

    def _apply_rules(
        self, operation: str, args: Sequence[Operand], value: int
    ) -> tuple[int, ScaledForm | None]:
        """Return the node of the result and its scaled form."""
        apply, first, last = self.graph.apply, args[0], args[-1]
        if operation in _EXPONENTIALS + _SATURATING:
            argument = first.value
            if operation in _SATURATING and first.scaled is not None:
                argument = self._saturate(first.scaled)
                value = apply(operation, argument)
            is_exponential = operation in _EXPONENTIALS
            return value, self._scale_exponential(operation, argument) if is_exponential else None
        if operation == "pow":
            return self._rewrite_power(first, last, value)
        if first.scaled is None and last.scaled is None:
            return value, None
        match operation, first.scaled, last.scaled:
            case "neg", ScaledForm() as form, _:
                return value, form._replace(mantissa=apply("neg", form.mantissa))
            case "add" | "sub", _, _:
                return value, self._scale_sum(operation, first, last)
            case "mul", _, _:
                return self._rewrite_product(first, last, value)
            case "div", ScaledForm() as form, None:
                return value, form._replace(mantissa=apply("div", form.mantissa, last.value))
            case "div", _, ScaledForm(mantissa, exponent):
                return apply("div", self._rescale(first, exponent), mantissa), None
            case "log", ScaledForm(mantissa, exponent), _:
                return apply("add", apply("log", mantissa), exponent), None
            case "log1p", ScaledForm() as form, _:
                exponent = self._get_nonnegative_exponent(form)
                offset = apply("expm1", apply("neg", exponent))
                shifted = apply("add", self._rescale(first, exponent), offset)
                return apply("add", apply("log1p", shifted), exponent), None
            case "sqrt", ScaledForm() as form, _:
                half = self.graph.add_number(Fraction(1, 2))
                return self._raise_scaled(form, apply("sqrt", form.mantissa), half)
        return value, None

    def _scale_exponential(self, function: str, argument: int) -> ScaledForm:
        apply = self.graph.apply
        exponent = shift = apply("excess", argument)
        if function in ("cosh", "sinh"):
            negative_excess = apply("excess", apply("neg", argument))
            exponent = apply("add", shift, negative_excess)
            shift = apply("sub", shift, negative_excess)
        return ScaledForm(apply(function, apply("remove_excess", argument, shift)), exponent)

    def _scale_sum(self, operation: str, first: Operand, last: Operand) -> ScaledForm:
        forms = [arg.scaled for arg in (first, last) if arg.scaled is not None]
        if len(forms) == 1:
            exponent, is_signed = self._get_nonnegative_exponent(forms[0]), False
        else:
            exponent = self.graph.apply("max", forms[0].exponent, forms[1].exponent)
            is_signed = forms[0].is_signed and forms[1].is_signed
        mantissas = self._rescale(first, exponent), self._rescale(last, exponent)
        return ScaledForm(self.graph.apply(operation, *mantissas), exponent, is_signed)

    def _rewrite_product(self, first: Operand, last: Operand, value: int) -> tuple[int, ScaledForm]:
        apply, left, right = self.graph.apply, self._get_form(first), self._get_form(last)
        mantissa = apply("mul", left.mantissa, right.mantissa)
        exponent = apply("add", left.exponent, right.exponent)
        for gate, factor in (first, last), (last, first):
            if gate.is_gate and factor.scaled is not None:
                exponent = apply("limit_gated_exponent", gate.value, exponent)
                value = apply("mul", mantissa, apply("exp", exponent))
        return value, ScaledForm(mantissa, exponent, left.is_signed or right.is_signed)

    def _rewrite_power(
        self, base: Operand, power: Operand, value: int
    ) -> tuple[int, ScaledForm | None]:
        apply = self.graph.apply
        constant_base, constant_power = (
            self.graph.get_number(base.value),
            self.graph.get_number(power.value),
        )
        if base.scaled is not None:
            mantissa_power = apply("pow", base.scaled.mantissa, power.value)
            return self._raise_scaled(base.scaled, mantissa_power, power.value)
        if constant_base is not None:
            if not 1 / MAX_EXPONENT < constant_base < MAX_EXPONENT:
                return value, None
            argument = power.value
            if power.scaled is not None:
                argument = self._saturate(power.scaled)
                value = apply("pow", base.value, argument)
            log_base = self.graph.add_number(Fraction(math.log(constant_base)))
            return value, self._scale_exponential("exp", apply("mul", log_base, argument))
        if base.quotient is not None:
            exponent = apply("quotient_excess", *base.quotient, power.value)
            scaled_base = apply("scale_quotient", *base.quotient, power.value, exponent)
        elif constant_power is None or abs(constant_power) > self.max_plain_power:
            exponent = apply("power_excess", base.value, power.value)
            scaled_base = apply("scale_base", base.value, power.value, exponent)
        else:
            return value, None
        return value, ScaledForm(apply("pow", scaled_base, power.value), exponent, is_signed=True)

    def _raise_scaled(
        self, base: ScaledForm, mantissa_power: int, power: int
    ) -> tuple[int, ScaledForm]:
        """Return a power of a scaled base, given that power of its mantissa."""
        apply = self.graph.apply
        product = apply("mul", base.exponent, power)
        exponent = apply("excess", product)
        mantissa = apply("mul", mantissa_power, apply("exp", apply("sub", product, exponent)))
        return apply("mul", mantissa_power, apply("exp", product)), ScaledForm(mantissa, exponent)

    def _saturate(self, form: ScaledForm) -> int:
        """Return the value, limited to a finite magnitude at which functions are saturated."""
        exponent = self.graph.apply("limit_exponent", form.mantissa, form.exponent)
        return self.graph.apply("mul", form.mantissa, self.graph.apply("exp", exponent))

    def _rescale(self, arg: Operand, exponent: int) -> int:
        """Return the mantissa that a value has at another exponent."""
        apply, form = self.graph.apply, self._get_form(arg)
        if form.exponent == exponent:
            return form.mantissa
        return apply("mul", form.mantissa, apply("exp", apply("sub", form.exponent, exponent)))

    def _get_form(self, arg: Operand) -> ScaledForm:
        return arg.scaled or ScaledForm(arg.value, self.graph.zero)

    def _get_nonnegative_exponent(self, form: ScaledForm) -> int:
        if not form.is_signed:
            return form.exponent
        return self.graph.apply("max", form.exponent, self.graph.zero)


@functools.lru_cache(256)
def prevent_overflow(program: Program) -> Program:
    """Return an equivalent program that uses scaled forms, or `program` if it needs none.

    The first three groups of symbols are taken as the time, the states and the inputs.
    """
    graph = Graph()
    rewriter = OverflowRewriter(graph)
    varying_symbols = {name for group in program.groups[:3] for name in group}
    results: list[Operand] = []
    is_rewritten = False
    for operation, *args in program.nodes:
        if operation in LEAVES:
            leaf = graph.add_symbol(args[0]) if operation == "symbol" else graph.add_number(args[0])
            results.append(Operand(leaf, is_varying=args[0] in varying_symbols))
            continue
        operands = [results[arg] for arg in args]
        value = graph.apply(operation, *(operand.value for operand in operands))
        results.append(rewriter.rewrite_operation(operation, operands, value))
        is_rewritten |= results[-1].value != value
    if not is_rewritten:
        return program
    return graph.extract_program([results[root].value for root in program.roots], *program.groups)
