"""The programs f and h of a model, from equations or a reaction scheme in text."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from identax.common.validation import require_known, validate_names
from identax.ode.events import Event, parse_event, validate_events
from identax.ode.scheme import build_mass_action_rates, read_scheme
from identax.symbolic.definitions import expand_definitions, parse_definitions
from identax.symbolic.graph import Graph, Program
from identax.symbolic.parsing import NAME_PATTERN, parse_expression

TIME = "t"
Expressions = Mapping[str, str | float] | Sequence[str] | str


class ParsedModel(NamedTuple):
    """The programs of (t, x, u, p), and the names of their entries."""

    f: Program
    h: Program
    states: tuple[str, ...]
    parameters: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class ModelExtensions(NamedTuple):
    """The optional arguments that equations and schemes share."""

    inputs: Sequence[str]
    definitions: Mapping[str, str | float] | None
    events: Event | Sequence[Event]


def parse_equations(
    dynamics: Mapping[str, str | float], outputs: Expressions | None, extensions: ModelExtensions
) -> ParsedModel:
    """Return the model for the arguments of `ODEModel.from_equations`."""
    if not isinstance(dynamics, Mapping):
        raise TypeError(
            'dynamics must be a dict from each state to its derivative, such as {"x": "-k*x"}, '
            f"not {reprlib.repr(dynamics)}"
        )
    graph, states = Graph(), validate_names(dynamics, "dynamics")
    named_outputs = name_outputs(outputs, states)
    reserved_names = {
        name: "is an output, so it cannot be used here too; write out its expression"
        for name, text in named_outputs.items()
        if str(text).strip() != name and name not in states
    }
    rates = [
        parse_expression(graph, dynamics[state], f"the equation of {state}", reserved_names)
        for state in states
    ]
    return _build_programs(graph, states, rates, named_outputs, extensions)


def parse_scheme(
    scheme: str, observed: Expressions | None, extensions: ModelExtensions
) -> ParsedModel:
    """Return the model for the arguments of `ODEModel.from_scheme`."""
    graph = Graph()
    species, reactions = read_scheme(graph, scheme)
    rates = build_mass_action_rates(graph, species, reactions)
    outputs = name_outputs(observed, species)
    for name, text in outputs.items():
        output_graph = Graph()
        symbols = output_graph.list_symbols(
            [parse_expression(output_graph, text, f"the output {name}")]
        )
        if set(symbols).isdisjoint([*species, *(extensions.definitions or ())]):
            require_known(symbols, species, f"observed[{name!r}]", "species")
    return _build_programs(graph, species, rates, outputs, extensions)


def name_outputs(outputs: Expressions | None, states: Iterable[str]) -> dict[str, str | float]:
    """Return expressions by name. Those in a list are named by their own text."""
    if isinstance(outputs, Mapping):
        return dict(outputs)
    texts = validate_names(states if outputs is None else outputs, "outputs")
    return {text: text for text in texts}


def _build_programs(
    graph: Graph,
    states: tuple[str, ...],
    rates: list[int],
    outputs: Mapping[str, str | float],
    extensions: ModelExtensions,
) -> ParsedModel:
    inputs = validate_names(extensions.inputs, "inputs")
    for name in (*states, *inputs):
        if name == TIME or not re.fullmatch(NAME_PATTERN, name):
            reason = "it stands for time" if name == TIME else "use letters, digits and _"
            raise ValueError(f"{name!r:.80} cannot name a state or an input: {reason}")
    output_roots = [
        parse_expression(graph, text, f"the output {name}") for name, text in outputs.items()
    ]
    signals = {TIME, *states, *inputs}
    definitions = parse_definitions(extensions.definitions, list(signals))
    events = validate_events(extensions.events)
    event_roots = [root for event in events for root in parse_event(graph, event, states)]
    symbols = [node[1] for node in graph.nodes if node[0] == "symbol"]
    expanded = expand_definitions(graph, [*rates, *output_roots, *event_roots], definitions)
    programs, used_symbols = dict(definitions), set(graph.list_symbols(expanded))
    defined_symbols = [x for name in extensions.definitions or () for x in programs[name].symbols]
    symbols = dict.fromkeys([*symbols, *filter(used_symbols.__contains__, defined_symbols)])
    for name, root in zip(outputs, output_roots, strict=True):
        if (name in signals or name in symbols) and root != graph.add_symbol(name):
            raise ValueError(
                f"the output {name} = {outputs[name]!s:.80} uses the name {name!r} twice, "
                "since a state, an input or a parameter has it too; rename the output"
            )
    other_names = signals.union(programs)
    parameters = tuple(name for name in symbols if name not in other_names)
    groups = [TIME], states, inputs, parameters
    f = graph.extract_program(expanded[: len(rates)], *groups)
    h = graph.extract_program(expanded[len(rates) :][: len(outputs)], *groups)
    return ParsedModel(f, h, states, parameters, inputs, tuple(outputs))
