"""Reaction schemes as text, such as "A -> B : k1; B <-> C : k2, k3; C -> sink"."""

import re
import reprlib
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from identax.symbolic.graph import Graph
from identax.symbolic.parsing import MAX_CHARACTERS, NAME_PATTERN, parse_expression

SINK = "sink"
_ARROW = re.compile(r"(<->|<=>|⇌|->|→)")
_TERM = re.compile(rf"([1-9][0-9]?)?\s*\*?\s*({NAME_PATTERN})")
_SYNTAX_HINT = 'write a reaction as "A -> B : k", "A <-> B : k1, k2", "A -> sink" or "-> A"'


class Reaction(NamedTuple):
    """One direction of a step: its stoichiometry, and the graph node of its rate constant."""

    text: str
    reactants: Counter[str]
    products: Counter[str]
    rate: int


def read_scheme(graph: Graph, scheme: object) -> tuple[tuple[str, ...], list[Reaction]]:
    """Return the species, in the order in which they appear, and the reactions."""
    if not isinstance(scheme, str):
        raise TypeError(f"the scheme must be text, not {reprlib.repr(scheme)}; {_SYNTAX_HINT}")
    if len(scheme) > MAX_CHARACTERS:
        raise ValueError(f"the scheme is too long: more than {MAX_CHARACTERS:,} characters")
    steps = [step.strip() for step in re.split(r"[;\n]", scheme) if step.strip()]
    if not steps:
        raise ValueError(f"the scheme has no reaction; {_SYNTAX_HINT}")
    reactions = [reaction for step in steps for reaction in _parse_step(graph, step)]
    _require_distinct_default_rates(reactions)
    species = dict.fromkeys(
        name for reaction in reactions for name in (*reaction.reactants, *reaction.products)
    )
    return tuple(species), reactions


def build_mass_action_rates(
    graph: Graph, species: tuple[str, ...], reactions: list[Reaction]
) -> list[int]:
    """Return the rate of change of each species."""
    terms: dict[str, list[int]] = {name: [] for name in species}
    for _, reactants, products, rate in reactions:
        flux = graph.reduce_balanced([rate, *map(graph.add_symbol, reactants.elements())], "mul")
        for name in reactants | products:
            coefficient = graph.add_number(products[name] - reactants[name])
            terms[name].append(graph.apply("mul", coefficient, flux))
    return [graph.reduce_balanced(terms[name]) for name in species]


def _require_distinct_default_rates(reactions: list[Reaction]) -> None:
    """Raise if different reactions without a rate get the same generated name."""
    first_by_rate: dict[int, Reaction] = {}
    for reaction in reactions:
        if ":" in reaction.text:
            continue
        first = first_by_rate.setdefault(reaction.rate, reaction)
        if (first.reactants, first.products) != (reaction.reactants, reaction.products):
            raise ValueError(
                f"{first.text!r:.80} and {reaction.text!r:.80} would share a rate's name; name one"
            )


def _generate_rate_name(reactants: Counter[str], products: Counter[str]) -> str:
    product_names = list(products.elements()) or [SINK]
    return "_".join(["k", *(list(reactants.elements()) or ["source"]), *product_names])


def _parse_step(graph: Graph, step: str) -> list[Reaction]:
    location = f"the reaction {step[:80]!r}"
    equation, colon, rates = step.partition(":")
    parts = _ARROW.split(equation)
    if len(parts) != 3:
        raise ValueError(f"{location} is malformed: it needs exactly one arrow; {_SYNTAX_HINT}")
    left, right = (_parse_side(side, location) for side in parts[::2])
    directions = [(left, right)] if parts[1] in ("->", "→") else [(left, right), (right, left)]
    draws_from_sink = any(SINK in side.split() for side in parts[::2][: len(directions)])
    if left == right or (draws_from_sink and not all(reactants for reactants, _ in directions)):
        reason = "changes nothing" if left == right else f"draws from the {SINK}"
        raise ValueError(f"{location} {reason}; {_SYNTAX_HINT}")
    if not parts[2].strip():
        raise ValueError(f"{location} is malformed: no species follows the arrow; {_SYNTAX_HINT}")
    texts = _split_rates(rates) if colon else [_generate_rate_name(*sides) for sides in directions]
    if len(texts) != len(directions):
        raise ValueError(
            f"{location} is malformed: it has {len(texts)} rates, not {len(directions)}; "
            f"{_SYNTAX_HINT}"
        )
    return [
        Reaction(step, *sides, parse_expression(graph, text.strip(), f"the rate of {location}"))
        for sides, text in zip(directions, texts, strict=True)
    ]


def _parse_side(side: str, location: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for term in side.split("+") if side.strip() else []:
        match = _TERM.fullmatch(term.strip())
        if not match:
            raise ValueError(
                f"{location} is malformed: {term.strip()[:80]!r} is no species; {_SYNTAX_HINT}"
            )
        if match[2] != SINK:
            counts[match[2]] += int(match[1] or 1)
    return counts


def _split_rates(rates: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    depth, comma_indices = 0, [-1]
    for index, character in enumerate(rates):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            comma_indices.append(index)
    bounds = pairwise([*comma_indices, len(rates)])
    return [rates[start + 1 : end] for start, end in bounds]
