"""Named expressions, which other expressions use like symbols."""

import graphlib
import re
import reprlib
from collections.abc import Mapping, Sequence

from identax.symbolic.graph import Graph, Program
from identax.symbolic.parsing import NAME_PATTERN, parse_expression

# Each name with its expression. An expression uses only the names before it.
Definitions = tuple[tuple[str, Program], ...]


def parse_definitions(
    definitions: Mapping[str, str | float] | None, reserved_names: Sequence[str]
) -> Definitions:
    """Return the argument `definitions`, which may refer to each other in any order."""
    if not isinstance(definitions, Mapping | None):
        raise TypeError(
            'definitions must be a dict from names to expressions, such as {"C": "A/V"}, '
            f"not {reprlib.repr(definitions)}"
        )
    programs, reserved = {}, set(reserved_names)
    for name, text in (definitions or {}).items():
        if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(f"{name!r:.80} cannot name a definition: use letters, digits and _")
        if name in reserved:
            raise ValueError(f"{name!r:.80} cannot name a definition, since the model uses it")
        graph = Graph()
        root = parse_expression(graph, text, f"the definition of {name}")
        programs[name] = graph.extract_program([root])
    dependencies = {
        name: [symbol for symbol in program.symbols if symbol in programs]
        for name, program in programs.items()
    }
    try:
        names = graphlib.TopologicalSorter(dependencies).static_order()
        return tuple((name, programs[name]) for name in names)
    except graphlib.CycleError as error:
        raise ValueError(
            f"the definitions are circular: {' uses '.join(error.args[1][::-1]):.200}"
        ) from None


def expand_definitions(graph: Graph, roots: Sequence[int], definitions: Definitions) -> list[int]:
    """Return `roots` with each defined symbol replaced by its expression."""
    if not definitions:
        return list(roots)
    expansions: dict[str, int] = {}
    for name, program in definitions:
        (expansions[name],) = graph.include_program(program, expansions)
    return graph.include_program(graph.extract_program(roots), expansions)
