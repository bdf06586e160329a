"""A model together with its inputs, as the right-hand side that the solver steps."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from identax._jax.internals import ClosedJaxpr, Jaxpr, eval_jaxpr
from identax._jax.jaxprs import compute_jaxpr_key, is_prng_key
from identax.ode.events import EventPrograms
from identax.ode.fields import AugmentedState, StateMap
from identax.ode.functions import trace_function
from identax.ode.jump_system import JumpSystem
from identax.ode.model import ModelFunction, ODEModel, call_as_written, call_model_function
from identax.ode.state_switches import compute_state_indicators
from identax.ode.switches import Modes, compute_time_modes, extract_switches
from identax.symbolic.graph import Program
from identax.symbolic.interpreter import create_evaluator

# The parameters of the model, and the constants of the input signal.
FieldArgs = tuple[Array, list[Array]]


@dataclasses.dataclass(frozen=True)
class InputSignal:
    """A function of time without the arrays that it closes over, compared by what it computes.

    A new lambda with the same code therefore compiles nothing, an old one sees a changed variable,
    and derivatives reach the arrays.
    """

    jaxpr: Jaxpr = dataclasses.field(compare=False)
    function: Callable[[Array], Array] = dataclasses.field(compare=False)
    dtypes: tuple[Hashable, ...]
    fingerprint: Hashable

    @classmethod
    def from_function(
        cls, function: Callable[[Array], Array], name: str
    ) -> tuple[Self, list[Array]]:
        """Return the signal and the constants to call it with. `name` is used in errors."""
        closed = trace_function(function, name, ())
        dtypes = tuple(constant.dtype for constant in closed.consts)
        signal = cls(closed.jaxpr, function, dtypes, compute_jaxpr_key(closed.jaxpr))
        return signal, list(map(_encode_constant, closed.consts))

    def __reduce__(self) -> tuple:
        return _retrace_signal, (type(self), self.function)  # A jaxpr cannot be pickled.

    def __call__(
        self, t: Array, constants: list[Array], as_written: bool = False
    ) -> Float[Array, " inputs"]:
        """Return the inputs. `as_written` omits the rewriting that prevents overflow."""
        decoded = list(map(_decode_constant, constants, self.dtypes))
        if as_written:
            return eval_jaxpr(self.jaxpr, decoded, t)[0]
        return create_evaluator(ClosedJaxpr(self.jaxpr, decoded))(t)[0]


class StackedInputSignal(InputSignal):
    """A function of time with a row for each experiment. An extra first constant is the row."""

    def __call__(
        self, t: Array, constants: list[Array], as_written: bool = False
    ) -> Float[Array, " inputs"]:
        row_index, *signal_constants = constants
        return super().__call__(t, signal_constants, as_written)[row_index.astype(int)]


@dataclasses.dataclass(frozen=True)
class DrivenField:
    """`f` or `h` of a model, whose inputs are the zero-order-hold values plus a signal.

    Attributes:
        is_time_dependent: Whether to locate switches in time, because the function or the
            signal depends on it.
    """

    function: ModelFunction
    signal: InputSignal | None
    is_time_dependent: bool = False
    events: EventPrograms | None = None

    @classmethod
    def create_dynamics(cls, model: ODEModel, signal: InputSignal | None) -> Self:
        """Return the field of `model.f`, with the model's events."""
        return cls(
            model.f, signal, signal is not None or model.depends_on_time, model.event_programs
        )

    def __call__(self, t: Array, y: AugmentedState, zoh_inputs: Array, args: FieldArgs) -> Array:
        parameters, constants = args
        u = self._compute_inputs(t, zoh_inputs, constants)
        return call_model_function(self.function, t, y[:, 0], u, parameters)[:, None]

    def compute_jacobian(
        self, t: Array, y: AugmentedState, zoh_inputs: Array, args: FieldArgs
    ) -> Array:
        return jnp.squeeze(jax.jacfwd(self, 1)(t, y, zoh_inputs, args), (1, 3))

    def compute_modes(
        self, t: Array, y: AugmentedState, zoh_inputs: Array, args: FieldArgs
    ) -> Modes:
        # The rewriting that prevents overflow adds comparisons that are no switches of the model.
        parameters, constants = args
        functions = [self.function, *([self.events.conditions] if self.events else [])]
        programs = [function for function in functions if isinstance(function, Program)]
        time_functions = functions + [extract_switches(x, of_state=False) for x in programs]
        state_functions = [
            extract_switches(x, of_state=True) if isinstance(x, Program) else x for x in functions
        ]

        def evaluate_time_switches(t: Array, x: Array) -> list[Array]:
            if not self.is_time_dependent:
                return []
            u = self._compute_inputs(t, zoh_inputs, constants, as_written=True)
            return [call_as_written(function, t, x, u, parameters) for function in time_functions]

        def evaluate_state_switches(x: Array) -> list[Array]:
            u = self._compute_inputs(t, zoh_inputs, constants, as_written=True)
            return [call_as_written(function, t, x, u, parameters) for function in state_functions]

        return Modes(
            compute_time_modes(evaluate_time_switches, t, y[:, 0]),
            compute_state_indicators(evaluate_state_switches, y[:, 0]),
        )

    def create_jump_system(
        self, state_count: int, arguments: PyTree, is_perturbed: PyTree
    ) -> JumpSystem:
        def compute_model_arguments(
            t: Array, arguments: PyTree, as_written: bool = False
        ) -> tuple[Array, Array]:
            zoh_inputs, (parameters, constants) = arguments
            return self._compute_inputs(t, zoh_inputs, constants, as_written), parameters

        return JumpSystem(
            lambda t, x, arguments: self(t, x[:, None], *arguments)[:, 0],
            lambda t, x, arguments: call_as_written(
                self.function, t, x, *compute_model_arguments(t, arguments, as_written=True)
            ),
            compute_model_arguments,
            self.events,
            state_count,
            arguments,
            is_perturbed,
        )

    def map_state(self, function: StateMap, y: AugmentedState, arguments: PyTree) -> AugmentedState:
        return function(y[:, 0], arguments)[:, None]

    def _compute_inputs(
        self, t: Array, zoh_inputs: Array, constants: list[Array], as_written: bool = False
    ) -> Array:
        if self.signal is None:
            return zoh_inputs
        return zoh_inputs + self.signal(t, constants, as_written)


def _retrace_signal(kind: type[InputSignal], function: Callable[[Array], Array]) -> InputSignal:
    signal, _ = kind.from_function(function, "u")
    return signal


def _encode_constant(constant: Any) -> Array:
    """Return a constant as float64 or integers, the types that the derivative rules handle."""
    if is_prng_key(constant):
        return jax.random.key_data(constant)
    array: Any = constant if isinstance(constant, jax.Array) else np.asarray(constant)
    if jnp.iscomplexobj(array):
        return jnp.stack([jnp.real(array), jnp.imag(array)]).astype(float)
    return array.astype(float) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _decode_constant(encoded: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(encoded, dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        encoded = lax.complex(encoded[0], encoded[1])
    return encoded.astype(dtype)
