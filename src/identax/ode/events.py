"""Events, which reset states when a condition becomes true."""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from identax.common.validation import require_known
from identax.symbolic.definitions import Definitions, expand_definitions
from identax.symbolic.graph import Graph, Program
from identax.symbolic.parsing import parse_expression

_CONDITIONS = ("gt", "ge", "where")


@dataclasses.dataclass(frozen=True)
class Event:
    """A reset of states, at each time at which a condition becomes true.

    A condition that is true at the start must first become false. A sample at the time of an event
    has the state after it.

    Attributes:
        condition: A comparison of expressions in the time, the states and the parameters, or
            several that are joined by `and`, `or` and `not`.
        reset: The new value of each state that changes, as an expression in the values before.

    >>> bounce = ix.Event("h < 0", {"v": "-e*v"})
    >>> ball = ix.ODEModel.from_equations({"h": "v", "v": "-g"}, events=[bounce])
    >>> print(np.round(ix.simulate(ball, [1.5], [1, 0], {"g": 2, "e": 0.5})["h"], 6))
    [0.25]
    """

    condition: str
    reset: Mapping[str, str | float]

    def __post_init__(self) -> None:
        if not isinstance(self.condition, str):
            raise TypeError(
                f'condition must be text such as "x > 1", not {reprlib.repr(self.condition)}'
            )
        if not isinstance(self.reset, Mapping) or not self.reset:
            raise TypeError(
                'reset must be a dict from states to their new values, such as {"x": "0"}, '
                f"not {reprlib.repr(self.reset)}"
            )
        object.__setattr__(self, "reset", dict(self.reset))

    def __hash__(self) -> int:
        return hash(self.condition)

    def _map_text(self, function: Callable) -> "Event":
        return Event(function(self.condition), function(self.reset))


class EventPrograms(NamedTuple):
    """The events of a model, as programs of (t, x, u, p).

    Attributes:
        conditions: Each event's condition, which is nonzero if it is true.
        resets: For each event, the whole state after it.
    """

    conditions: Program
    resets: tuple[Program, ...]


def validate_events(events: object) -> tuple[Event, ...]:
    """Return the argument `events`, which is one `Event` or a list of them."""
    listed = [events] if isinstance(events, Event) else events
    if not isinstance(listed, list | tuple) or not all(isinstance(x, Event) for x in listed):
        raise TypeError(f"events must be a list of ix.Event, not {reprlib.repr(events)}")
    return tuple(listed)


def parse_event(graph: Graph, event: Event, states: Sequence[str]) -> list[int]:
    """Return the nodes of the condition, and then of each state after the event."""
    label = f"the event {event.condition!r:.80}"
    require_known(event.reset, states, f"the reset of {label}", "states")
    condition = parse_expression(graph, event.condition, label)
    resets = {
        name: parse_expression(graph, text, f"the reset of {name} in {label}")
        for name, text in event.reset.items()
    }
    return [condition, *(resets.get(name, graph.add_symbol(name)) for name in states)]


def build_event_programs(
    events: Sequence[Event], definitions: Definitions, groups: Sequence[Sequence[str]]
) -> EventPrograms | None:
    """Return the programs, or None without events. `groups` holds the names in (t, x, u, p)."""
    if not events:
        return None
    _, states, inputs, _ = groups
    graph, conditions, resets = Graph(), [], []
    for event in events:
        label = f"the event {event.condition!r:.80}"
        roots = expand_definitions(graph, parse_event(graph, event, states), definitions)
        names = [name for group in groups for name in group]
        require_known(graph.list_symbols(roots), names, label, "states, inputs and parameters")
        if graph.nodes[roots[0]][0] not in _CONDITIONS:
            raise ValueError(f'the condition of {label} must be a comparison, such as "x > 1"')
        if used_inputs := [name for name in graph.list_symbols(roots[:1]) if name in inputs]:
            raise ValueError(
                f"the condition of {label} uses the input {used_inputs[0]!r}, but only the time, "
                "states and parameters can trigger an event"
            )
        conditions.append(roots[0])
        resets.append(graph.extract_program(roots[1:], *groups))
    return EventPrograms(graph.extract_program(conditions, *groups), tuple(resets))
