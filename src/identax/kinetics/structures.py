"""Networks from a reaction scheme, or for a whole matrix of some structure."""

import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from identax.common.limits import MAX_REACTIONS, MAX_SPECIES, require_within_limit
from identax.common.validation import require_known
from identax.kinetics.network import Network
from identax.ode.model import TIME
from identax.ode.scheme import read_scheme
from identax.parameters.identifiers import ParameterId, Role, assign_labels
from identax.parameters.parameter_map import ModelSignature, ParameterStructure
from identax.symbolic.graph import Graph, Program
from identax.symbolic.parsing import NAME_PATTERN, parse_expression

STRUCTURES = ("free", "rates", "mechanical")
_SUMS = ("add", "sub")
_ARITHMETIC = (*_SUMS, "neg", "mul", "div")

Pattern = tuple[tuple[bool, ...], ...]


class NetworkRequest(NamedTuple):
    """Everything that determines a network, in a hashable form.

    Attributes:
        columns: The labels of the measured columns, or their number if they have none.
        observed: The label and the expression of each output, if the caller gave them.
        user_names: The names in `x0` and `dead_time`, which a generated label must not take.
    """

    scheme: str | None
    structure: str
    pattern: Pattern | None
    columns: tuple[Hashable, ...] | int
    observed: tuple[tuple[str, str], ...] | None
    user_names: tuple[str, ...]


class _Reaction(NamedTuple):
    """A first-order reaction. Its rate is a node of the graph, or a parameter to be labelled."""

    rate: int | ParameterId
    reactant: int
    stoichiometry: dict[int, int]


@functools.lru_cache(256)  # A loop of fits parses and compiles once.
def build_network(request: NetworkRequest) -> Network:
    graph, columns = Graph(), request.columns
    if request.scheme is None:
        is_unnamed = isinstance(columns, int)
        species = columns = tuple(f"x{k + 1}" for k in range(columns)) if is_unnamed else columns
        state_names = _name_states(species)
        reactions = _list_matrix_entries(graph, state_names, request.structure, request.pattern)
        symbols = tuple(f"amount {k}" for k in range(len(species)))
        outputs = list(map(graph.add_symbol, symbols))
    else:
        species, reactions = _read_first_order_scheme(graph, request.scheme)
        state_names = symbols = species
        columns, outputs = _parse_outputs(graph, species, request)

    generated = [reaction.rate for reaction in reactions if isinstance(reaction.rate, ParameterId)]
    labels = assign_labels(generated, request.user_names)
    rates = [
        graph.add_symbol(labels[rate]) if isinstance(rate, ParameterId) else rate
        for rate, _, _ in reactions
    ]
    signals = {TIME, *symbols}
    parameters = tuple(
        name for name in graph.list_symbols([*rates, *outputs]) if name not in signals
    )
    stoichiometry = np.zeros((len(species), len(reactions)))
    for index, reaction in enumerate(reactions):
        stoichiometry[list(reaction.stoichiometry), index] = list(reaction.stoichiometry.values())
    column_by_root = {root: index for index, root in enumerate(outputs)}
    return Network(
        ModelSignature(species, parameters, (TIME, *species), True, state_names, symbols),
        columns,
        graph.extract_program(rates, parameters),
        graph.extract_program(outputs, [TIME], symbols, parameters),
        np.array([reaction.reactant for reaction in reactions]),
        stoichiometry,
        np.array([column_by_root.get(graph.add_symbol(symbol), -1) for symbol in symbols]),
        has_signed_rates=request.scheme is None and request.structure != "rates",
    )


@functools.lru_cache(256)
def find_nonnegative_parameters(
    network: Network, structure: ParameterStructure, includes_amounts: bool
) -> np.ndarray:
    """Return a mask of the free parameters in a rate, or an amount, outside any function."""
    if network.has_signed_rates:
        return np.zeros(len(structure.labels), bool)
    names = _find_operands(network.rates, network.rates.roots, _ARITHMETIC)
    if includes_amounts:
        amount_count = structure.experiment_count * len(network.species)
        amounts = structure.program.roots[:amount_count]
        names |= _find_operands(structure.program, amounts, _ARITHMETIC)
    return structure.find_parameters(names)


def _name_states(columns: tuple[Hashable, ...]) -> tuple[str, ...]:
    """Return the column labels if they can be joined by underscores, and otherwise x1, x2, …."""
    labels = tuple(label for label in columns if isinstance(label, str))
    if labels == columns and all(re.fullmatch(NAME_PATTERN, x) and "_" not in x for x in labels):
        return labels
    positional = [ParameterId(f"x{k + 1}") for k in range(len(columns))]
    pairs = zip(columns, positional, strict=True)
    other_names = [str(label) for label, identifier in pairs if label != identifier.name]
    return tuple(assign_labels(positional, other_names).values())


def _read_first_order_scheme(graph: Graph, scheme: str) -> tuple[tuple[str, ...], list[_Reaction]]:
    species, steps = read_scheme(graph, scheme)
    require_within_limit(len(species), MAX_SPECIES, "species", "split the scheme")
    require_within_limit(len(steps), MAX_REACTIONS, "reactions", "split the scheme")
    reactions, indices = [], {name: index for index, name in enumerate(species)}
    for text, reactants, products, rate in steps:
        signals = [name for name in graph.list_symbols([rate]) if name == TIME or name in indices]
        if reactants.total() != 1 or signals:
            cause = "it is second-order or higher" if reactants else "it is a source"
            cause = f"its rate depends on {signals[0]}" if signals else cause
            raise ValueError(
                f"the reaction {text!r} is not linear with constant rates, since {cause}; "
                "fit_rates takes first-order steps only"
            )
        changes = {indices[name]: products[name] - reactants[name] for name in reactants | products}
        reactions.append(_Reaction(rate, indices[next(iter(reactants))], changes))
    return species, reactions


def _parse_outputs(
    graph: Graph, species: tuple[str, ...], request: NetworkRequest
) -> tuple[tuple[Hashable, ...], list[int]]:
    """Return the labels of the measured columns, and their expressions."""
    observed, columns = request.observed, request.columns
    if observed is None and not isinstance(columns, int):
        require_known(columns, species, "a column of the measurements", "species")
        return columns, [graph.add_symbol(str(label)) for label in columns]
    observed = observed or tuple(zip(species, species, strict=True))
    if isinstance(columns, int) and columns != len(observed):
        raise ValueError(
            f"the measurements have {columns} unnamed columns, but {len(observed)} are expected; "
            "name them in a dict or a frame, or list what they are as observed="
        )
    roots, lowercase_species = [], {name.lower() for name in species}
    for label, text in observed:
        argument = f"observed[{label!r}]"
        roots.append(parse_expression(graph, text, argument))
        used_names = graph.list_symbols(roots[-1:])
        # A summand that differs from a species only in case could be a baseline, but is far more
        # often a typing error.
        summands = _find_operands(graph, roots[-1:], _SUMS).difference(species)
        misspelled = [x for x in used_names if x in summands and x.lower() in lowercase_species]
        if misspelled or set(used_names).isdisjoint(species):
            require_known(misspelled or used_names or ["a constant"], species, argument, "species")
    return tuple(label for label, _ in observed), roots


def _list_matrix_entries(
    graph: Graph, names: Sequence[str], structure: str, pattern: Pattern | None
) -> list[_Reaction]:
    """Return a reaction for each entry of K that may differ from zero."""
    size, half = len(names), len(names) // 2
    allowed = np.ones((size, size), bool) if pattern is None else np.array(pattern)
    if allowed.shape != (size, size) or not allowed.any():
        raise ValueError(
            f"pattern must be {size} × {size}, with True where the matrix may differ from zero"
        )
    require_within_limit(
        int(allowed[half if structure == "mechanical" else 0 :].sum()),
        MAX_REACTIONS,
        f"matrix entries for {size:,} species",
        "the measurements need a column for each species, and pattern= sets entries to zero",
    )
    entries = np.argwhere(allowed).tolist()
    if structure == "free":
        return [
            _Reaction(ParameterId(f"{names[i]}_{names[j]}", Role.MATRIX_ENTRY), j, {i: 1})
            for i, j in entries
        ]
    if structure == "rates":
        if size == 1:
            raise ValueError('structure="rates" conserves mass, so it needs two species or more')
        return [
            _Reaction(ParameterId(f"{names[j]}_{names[i]}", Role.TRANSFER_RATE), j, {i: 1, j: -1})
            for j, i in sorted((j, i) for i, j in entries if i != j)
        ]
    if size % 2:
        raise ValueError('structure="mechanical" needs the positions and then as many velocities')
    reactions = [_Reaction(graph.one, half + i, {i: 1}) for i in range(half)]
    force_entries = [(i, j) for i, j in entries if i >= half]
    for i, j in sorted(force_entries, key=lambda entry: entry[1] >= half):
        low, high = sorted([i - half + 1, j % half + 1])
        role = Role.DAMPING_ENTRY if j >= half else Role.MATRIX_ENTRY
        reactions.append(_Reaction(ParameterId(f"{low}_{high}", role), j, {i: -1}))
    return reactions


def _find_operands(
    expressions: Graph | Program, roots: Iterable[int], operations: tuple[str, ...]
) -> set[str]:
    """Return the names that some expressions reach through the given operations alone."""
    names, stack, visited = set(), list(roots), set()
    while stack:
        operation, *args = expressions.nodes[stack.pop()]
        if operation == "symbol":
            names.add(args[0])
        elif operation in operations:
            stack += set(args) - visited
            visited.update(args)
    return names
