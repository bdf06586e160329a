"""The nonlinear model ẋ = f(t, x, u, p), y = h(t, x, u, p)."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import equinox as eqx
import jax
from jaxtyping import Array, Float, PyTree

from identax._jax.internals import ClosedJaxpr, eval_jaxpr
from identax._jax.jaxprs import compute_constant_key
from identax.common.summary import Summarized, format_names
from identax.common.types import NumericArray
from identax.common.validation import require_float64, validate_names
from identax.data.parameter_tree import (
    append_missing_values,
    flatten_parameters,
    is_number,
    list_entry_names,
)
from identax.data.spelling import unify_spellings
from identax.ode.equations import (
    TIME,
    Expressions,
    ModelExtensions,
    name_outputs,
    parse_equations,
    parse_scheme,
)
from identax.ode.events import Event, EventPrograms, build_event_programs, validate_events
from identax.ode.functions import TracedFunction
from identax.ode.inspection import BRANCHING_OPERATIONS, is_piecewise
from identax.symbolic.definitions import expand_definitions, parse_definitions
from identax.symbolic.evaluation import evaluate_as_written, evaluate_program
from identax.symbolic.graph import Graph, Program
from identax.symbolic.parsing import parse_expression

ModelFunction = Program | TracedFunction
# A scalar or a vector, as one of the arguments (t, x, u, p).
ModelArgument = NumericArray | Sequence[float] | float


class ODEModel(Summarized):
    """A system of ordinary differential equations, with named signals and parameters.

    Models with the same names, values and functions compare and hash equal.

    Args:
        f: `f(t, x, u, p)` returns ẋ, in any JAX code. `x` and `u` are vectors.
        h: `h(t, x, u, p)` returns the outputs. Without it every state is an output.
        states: The names of the states.
        parameters: A list of names, and then `p` is a vector. Or a pytree of values, such as a
            dict or an Equinox network, and then `p` is such a pytree.
        inputs: The names of the inputs.
        outputs: The names of the outputs; y1, y2, … by default.
        definitions: Named expressions, for `events` and `with_outputs`.
        events: A list of `Event`.
        is_scheme: Whether states that an `x0` leaves out start at zero, and a fit keeps the
            parameters non-negative.

    Attributes:
        states, parameters, inputs, outputs: Tuples of names.
        values: The numbers of a pytree of parameters, in the order of their names, or None.
            A parameter that `with_outputs` added has NaN.

    >>> ix.ODEModel(lambda t, x, u, p: -p[0] * x + u, states=["x"], parameters=["k"], inputs=["u"])
    ODEModel
      states      x
      parameters  k
      inputs      u
      outputs     x
    """

    values: Float[NumericArray, " parameters"] | None
    f: ModelFunction = eqx.field(static=True)
    h: ModelFunction = eqx.field(static=True)
    states: tuple[str, ...] = eqx.field(static=True)
    parameters: tuple[str, ...] = eqx.field(static=True)
    inputs: tuple[str, ...] = eqx.field(static=True)
    outputs: tuple[str, ...] = eqx.field(static=True)
    events: tuple[Event, ...] = eqx.field(static=True)
    event_programs: EventPrograms | None = eqx.field(static=True)
    definitions: tuple[tuple[str, str | float], ...] = eqx.field(static=True)
    is_scheme: bool = eqx.field(static=True)
    depends_on_time: bool = eqx.field(static=True)

    def __init__(
        self,
        f: Callable[..., PyTree] | Program,
        h: Callable[..., PyTree] | Program | None = None,
        *,
        states: Sequence[str],
        parameters: Sequence[str] | PyTree = (),
        inputs: Sequence[str] = (),
        outputs: Sequence[str] | None = None,
        definitions: Mapping[str, str | float] | None = None,
        events: Event | Sequence[Event] = (),
        is_scheme: bool = False,
    ) -> None:
        require_float64()
        self.states = validate_names(states, "states")
        self.inputs = validate_names(inputs, "inputs")
        self.is_scheme, self.values, packing = is_scheme, None, None
        if any(map(is_number, jax.tree.leaves(parameters))):
            self.values, packing = flatten_parameters(parameters)
            parameters = list_entry_names(parameters)
        self.parameters = validate_names(parameters, "parameters")
        validate_names(
            [*self.states, *self.inputs, *self.parameters], "states + inputs + parameters"
        )
        if not self.states:
            raise ValueError("states is empty, but a model needs at least one")
        if h is None:
            h = _observe_all_states
            outputs = self.states if outputs is None else outputs
        sizes = len(self.states), len(self.inputs), len(self.parameters)
        self.f = f if isinstance(f, ModelFunction) else TracedFunction(f, packing, sizes)
        self.h = h if isinstance(h, ModelFunction) else TracedFunction(h, packing, sizes)
        groups = [TIME], self.states, self.inputs, self.parameters
        parsed_definitions = parse_definitions(definitions, [x for group in groups for x in group])
        self.definitions, self.events = tuple((definitions or {}).items()), validate_events(events)
        self.event_programs = build_event_programs(self.events, parsed_definitions, groups)
        self.depends_on_time = _uses_time(self.f) or (
            self.event_programs is not None and _uses_time(self.event_programs.conditions)
        )
        if outputs is None:
            outputs = [f"y{index + 1}" for index in range(_count_results(self.h))]
        self.outputs = validate_names(outputs, "outputs")
        for label, function, names in ("f", self.f, self.states), ("h", self.h, self.outputs):
            if (count := _count_results(function)) != len(names):
                raise ValueError(
                    f"{label} returns {count} values for the {len(names)} of {format_names(names)}"
                )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ODEModel) or self._get_structure() != other._get_structure():
            return False
        if self.values is None or other.values is None:
            return self.values is other.values
        return compute_constant_key(self.values) == compute_constant_key(other.values)

    def __hash__(self) -> int:
        return hash(self._get_structure())

    @classmethod
    @unify_spellings
    def from_equations(
        cls,
        dynamics: Mapping[str, str | float],
        outputs: Expressions | None = None,
        inputs: Sequence[str] = (),
        *,
        definitions: Mapping[str, str | float] | None = None,
        events: Event | Sequence[Event] = (),
    ) -> "ODEModel":
        """Return the model of equations in text. `t` is time, and any free name a parameter.

        Args:
            dynamics: The derivative of each state, by its name.
            outputs: What is measured, as a dict of expressions or a list; by default every state.
            inputs: The names of the inputs.
            definitions: Named expressions, which any expression of the model may use.
            events: A list of `Event`.

        >>> ix.ODEModel.from_equations({"x": "u - Vm*x/(Km + x)"}, {"y": "c*x"}, ["u"]).parameters
        ('Vm', 'Km', 'c')
        """
        parsed = parse_equations(dynamics, outputs, ModelExtensions(inputs, definitions, events))
        return cls(**parsed._asdict(), definitions=definitions, events=events)

    @classmethod
    @unify_spellings
    def from_scheme(
        cls,
        scheme: str,
        observed: Expressions | None = None,
        inputs: Sequence[str] = (),
        *,
        definitions: Mapping[str, str | float] | None = None,
        events: Event | Sequence[Event] = (),
    ) -> "ODEModel":
        """Return the mass-action model of a reaction scheme.

        Args:
            scheme: Steps such as "A -> B : k1", "B <-> C : k2, k3", "A + C -> sink" or the source
                "-> A : u", between semicolons or on separate lines. A rate is any expression; one
                that is left out is named like k_A_B.
            observed: What is measured, as in `from_equations`; by default every species.
            inputs: The names of the inputs, which the rates may use.
            definitions: As in `from_equations`.
            events: A list of `Event`.

        >>> ix.ODEModel.from_scheme("A -> B : k*f; A -> sink : k*(1 - f); B -> sink").parameters
        ('k', 'f', 'k_B_sink')
        """
        parsed = parse_scheme(scheme, observed, ModelExtensions(inputs, definitions, events))
        return cls(**parsed._asdict(), definitions=definitions, events=events, is_scheme=True)

    @unify_spellings
    def with_outputs(self, outputs: Expressions) -> "ODEModel":
        """Return the same system with other outputs: expressions, in which its own may appear.

        A new name in them is a new parameter.
        """
        graph, named_outputs = Graph(), name_outputs(outputs, ())
        model_names = (*self.states, *self.inputs, *self.parameters)
        # An output with the name of a state or parameter gets a symbol that no text can contain.
        output_symbols = [f" {name}" if name in model_names else name for name in self.outputs]
        roots = [
            graph.add_symbol(str(text))
            if text in (*output_symbols, *model_names)
            else parse_expression(graph, text, f"the output {name}")
            for name, text in named_outputs.items()
        ]
        roots = expand_definitions(graph, roots, parse_definitions(dict(self.definitions), ()))
        known_names = {TIME, *model_names, *output_symbols}
        new_parameters = [name for name in graph.list_symbols(roots) if name not in known_names]
        parameters = (*self.parameters, *new_parameters)
        groups = [TIME], self.states, self.inputs, parameters
        if isinstance(self.f, Program) and isinstance(self.h, Program):
            substitutions = dict(
                zip(output_symbols, graph.include_program(self.h, {}), strict=True)
            )
            f = graph.extract_program(graph.include_program(self.f, {}), *groups)
            h = graph.extract_program(
                graph.include_program(graph.extract_program(roots), substitutions), *groups
            )
        else:
            count = len(self.parameters)
            f = partial(_call_with_leading_parameters, self.f, count) if new_parameters else self.f
            output_program = graph.extract_program(roots, *groups, output_symbols)
            h = partial(_compose_outputs, output_program, self.h, count)

        model = ODEModel(
            f,
            h,
            states=self.states,
            parameters=parameters,
            inputs=self.inputs,
            outputs=tuple(named_outputs),
            definitions=dict(self.definitions),
            events=self.events,
            is_scheme=self.is_scheme,
        )
        if self.values is None:
            return model
        values = append_missing_values(self.values, len(new_parameters))
        return eqx.tree_at(lambda x: x.values, model, values, is_leaf=lambda x: x is None)

    def derivative(
        self, t: ModelArgument, x: ModelArgument, u: ModelArgument, p: ModelArgument
    ) -> Float[Array, " states"]:
        """Return ẋ, for vectors in the order of the model's names."""
        return call_model_function(self.f, t, x, u, p)

    def observe(
        self, t: ModelArgument, x: ModelArgument, u: ModelArgument, p: ModelArgument
    ) -> Float[Array, " outputs"]:
        """Return y, for vectors in the order of the model's names."""
        return call_model_function(self.h, t, x, u, p)

    def jaxpr(self, function: TracedFunction) -> ClosedJaxpr:
        """Return the trace of `f` or of `h`."""
        return function.closed

    def has_branches(self) -> bool:
        """Return whether the model is piecewise, as with abs, max, where, a table or an event."""
        return bool(self.events) or any(
            any(node[0] in {*BRANCHING_OPERATIONS, "where"} for node in function.nodes)
            if isinstance(function, Program)
            else is_piecewise(function.closed.jaxpr)
            for function in (self.f, self.h)
        )

    def _get_structure(self) -> Hashable:
        names = self.states, self.parameters, self.inputs, self.outputs
        return self.f, self.h, names, self.event_programs, self.definitions, self.is_scheme

    def _list_names(self) -> tuple[object, ...]:
        return (
            *self.states,
            *self.inputs,
            *self.parameters,
            *self.outputs,
            *dict(self.definitions),
        )

    def _format_rows(self) -> dict[str, str]:
        kinds = "states", "parameters", "inputs", "outputs"
        rows = {kind: format_names(getattr(self, kind)) for kind in kinds}
        conditions = [event.condition for event in self.events]
        return rows | {"events": format_names(conditions)} if conditions else rows

    def _format_table(self) -> dict[str, str]:
        return self._format_rows()


def call_model_function(function: ModelFunction, *args: ModelArgument) -> Array:
    """Return `f` or `h` at (t, x, u, p)."""
    return evaluate_program(function, *args) if isinstance(function, Program) else function(*args)


def call_as_written(function: ModelFunction, t: Array, x: Array, u: Array, p: Array) -> Array:
    """Return `f` or `h` without the rewriting that prevents overflow."""
    if isinstance(function, Program):
        return evaluate_as_written(function, t, x, u, p)
    return eval_jaxpr(function.closed.jaxpr, function.closed.consts, t, x, u, p)[0]


def _count_results(function: ModelFunction) -> int:
    if isinstance(function, Program):
        return len(function.roots)
    return function.closed.out_avals[0].size


def _uses_time(function: ModelFunction) -> bool:
    if isinstance(function, Program):
        return TIME in function.symbols
    jaxpr = function.closed.jaxpr
    return any(atom is jaxpr.invars[0] for equation in jaxpr.eqns for atom in equation.invars)


def _call_with_leading_parameters(
    function: ModelFunction, parameter_count: int, t: Array, x: Array, u: Array, p: Array
) -> Array:
    # The new model is traced, and the exact rank test needs that trace without any rewriting.
    return call_as_written(function, t, x, u, p[:parameter_count])


def _compose_outputs(
    program: Program, h: ModelFunction, parameter_count: int, t: Array, x: Array, u: Array, p: Array
) -> Array:
    outputs = _call_with_leading_parameters(h, parameter_count, t, x, u, p)
    return evaluate_as_written(program, t, x, u, p, outputs)


def _observe_all_states(t: Array, x: Array, u: Array, p: PyTree) -> Array:
    return x
