"""The input of a rank test: a model, the property to test, its unknowns and its experiments."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from identax.ode.model import TIME, ModelFunction, ODEModel
from identax.ode.system import InputSignal
from identax.parameters.identifiers import ParameterId, Role
from identax.parameters.parameter_map import (
    InitialState,
    ModelSignature,
    ParameterMap,
    ParameterSpec,
    build_parameter_structure,
)
from identax.symbolic.analytic import NotExactError
from identax.symbolic.graph import Program
from identax.symbolic.lowering import lower_jaxpr

Property = Literal["identifiability", "observability", "accessibility"]
# Each experiment adds a column for every state, and the elimination is cubic in the columns.
MAX_EXPERIMENTS = 100


class GivenInputs(NamedTuple):
    """Inputs that the caller gave: a zero-order hold from each of `times`, plus a signal."""

    times: Float[np.ndarray, " times"]
    zoh_inputs: Float[np.ndarray, "times inputs"]
    signal: InputSignal | None
    signal_constants: list[Array]


class SamplingConstraints(NamedTuple):
    """What the numerical test must use instead of random draws.

    Attributes:
        nominal_values: Values for some of `RankProblem.variables`.
        times: The sample times, sorted and distinct. The trajectory starts at time zero.
    """

    nominal_values: Mapping[ParameterId, float]
    times: Float[np.ndarray, " samples"] | None = None
    inputs: GivenInputs | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class RankProblem:
    """The definition of the matrix whose null space a `RankTest` computes.

    Attributes:
        parameter_map: Gives each experiment's initial state and the model's parameters.
        variables: The free parameters of the map, with the initial states first. Each takes a
            random value, whether it is unknown or known at a generic value.
        unknowns: The columns of the matrix: initial states, and then parameters.
        is_input_varying: For each input, whether it varies in time.
        constraints: Values, times and inputs for the numerical test.
    """

    model: ODEModel
    tested_property: Property
    parameter_map: ParameterMap
    variables: tuple[ParameterId, ...]
    unknowns: tuple[ParameterId, ...]
    is_input_varying: tuple[bool, ...]
    constraints: SamplingConstraints | None = None

    @property
    def is_accessibility(self) -> bool:
        return self.tested_property == "accessibility"

    @property
    def experiment_count(self) -> int:
        return self.parameter_map.structure.experiment_count

    @property
    def block_row_count(self) -> int:
        """The number of rows that each sample or derivative order adds to the matrix."""
        return sum(self.is_input_varying) if self.is_accessibility else len(self.model.outputs)

    @functools.cached_property
    def state_column_count(self) -> int:
        """The number of initial states among the `unknowns`."""
        return sum(unknown.role is Role.STATE for unknown in self.unknowns)

    def list_labels(self, identifiers: Sequence[ParameterId]) -> tuple[str, ...]:
        """Return the unique label of each variable or unknown."""
        generated = dict(self.parameter_map.structure.generated)
        return tuple(generated.get(identifier, identifier.name) for identifier in identifiers)


def build_rank_problem(
    model: ODEModel,
    tested_property: Property,
    *,
    initial_states: tuple[InitialState | None, ...] = (None,),
    known: Mapping[str, float | None] | None = None,
    constant_inputs: Collection[str] = (),
) -> RankProblem:
    """Return the rank problem for validated arguments.

    Args:
        model: The model.
        tested_property: Parameters are unknowns only for identifiability. For accessibility every
            state is a column, whether its initial value is known or not.
        initial_states: One for each experiment, or None where the whole state is free.
        known: The value of each known state or parameter, or None for a generic value.
        constant_inputs: The inputs that are constant in each experiment.
    """
    known = known or {}
    signature = ModelSignature(
        model.states, model.parameters, (TIME, *model.states), has_zero_default=model.is_scheme
    )
    spec = ParameterSpec(initial_states, initial_role=Role.STATE)
    structure = build_parameter_structure(signature, spec)
    labels = dict(zip(structure.identifiers, structure.labels, strict=True))
    states = [identifier for identifier in labels if identifier.role is Role.STATE]
    parameters = [identifier for identifier in labels if identifier.role is not Role.STATE]

    # A known state has its value in every experiment.
    known_values = {
        label: value
        for identifier, label in labels.items()
        if (value := known.get(identifier.name)) is not None
    }
    structure = build_parameter_structure(signature, spec._replace(fixed=tuple(known_values)))
    # The only other known label is that of the dead time, which is zero.
    known_vector = np.array([known_values.get(label, 0.0) for label in structure.known_labels])
    variables = tuple(x for x in (*states, *parameters) if labels[x] not in known_values)

    if tested_property == "accessibility":
        unknowns = tuple(states)
    else:
        candidates = [*states, *parameters] if tested_property == "identifiability" else states
        unknowns = tuple(identifier for identifier in candidates if identifier.name not in known)
    is_input_varying = tuple(name not in constant_inputs for name in model.inputs)
    parameter_map = ParameterMap(structure, known_vector)
    return RankProblem(model, tested_property, parameter_map, variables, unknowns, is_input_varying)


def lower_model_function(model: ODEModel, function: ModelFunction) -> Program:
    """Return a model's `f` or `h` as a program of (t, x, u, p), or raise `NotExactError`."""
    if model.events:
        raise NotExactError("it has events")
    return function if isinstance(function, Program) else lower_jaxpr(model.jaxpr(function))
