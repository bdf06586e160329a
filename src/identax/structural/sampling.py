"""SERC's random trajectories: values, inputs and times, within a problem's constraints."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from identax.ode.problem import estimate_state_scales
from identax.ode.system import DrivenField
from identax.parameters.identifiers import ParameterId
from identax.structural.domain import DomainCheck, DomainSearch
from identax.structural.problem import RankProblem, SamplingConstraints
from identax.structural.sensitivity import (
    PointEvaluation,
    SensitivitySystem,
    TrajectoryArguments,
    evaluate_point,
)

# Limits for given sample times. The sensitivities of one trajectory then take up to 2 GB.
MAX_SAMPLES, MAX_SENSITIVITY_ENTRIES = 1_000_000, 250_000_000


class TrajectorySpec(NamedTuple):
    """A trajectory, in the terms in which it is drawn and mutated.

    Attributes:
        values: Those of the problem's variables.
        input_levels: The inputs from the start, and from each sample, until the next sample.
        horizon: The duration, in units of the median time constant at the start.
        grading: From 0 for evenly spaced samples, to 1 to resolve the fastest time constant.
    """

    values: Float[np.ndarray, " variables"]
    input_levels: Float[np.ndarray, "experiments samples inputs"]
    horizon: float
    grading: float


@dataclasses.dataclass(frozen=True)
class SamplingOptions:
    """The distribution of the trajectories. A spread is the standard deviation of a logarithm.

    Attributes:
        max_dense_columns: Up to this many columns in an experiment, there is a sample for each,
            which is the most that one output can need.
        oversampling_factor: Otherwise, the ratio of rows to columns.
        extra_sample_count: The samples that are added in both cases.
        initial_spread, initial_horizon, initial_grading: Those of the first trajectory.
        spread_range, horizon_range: Those of the later independent trajectories.
        input_std_range: The standard deviation of their input levels.
        max_hold_samples: The most samples for which they hold an input level.
        mutation_spread: The spread of the factors by which a mutation changes the values.
        level_mutation_probability: The probability that it redraws the inputs at a sample.
        horizon_mutation: The mean and the spread of the logarithm of its factor on the horizon.
    """

    max_dense_columns: int = 120
    oversampling_factor: int = 3
    extra_sample_count: int = 12
    initial_spread: float = 0.3
    initial_horizon: float = 3.0
    initial_grading: float = 0.3
    spread_range: tuple[float, float] = (0.2, 1.2)
    horizon_range: tuple[float, float] = (0.5, 60.0)
    input_std_range: tuple[float, float] = (0.5, 2.0)
    max_hold_samples: int = 4
    mutation_spread: float = 0.25
    level_mutation_probability: float = 0.2
    horizon_mutation: tuple[float, float] = (0.1, 0.4)
    domain_search: DomainSearch = dataclasses.field(default_factory=DomainSearch)


class TrajectorySampler:
    """Draws and mutates the trajectories of one problem.

    Attributes:
        system: The static argument of the compiled functions.
        sample_count: The number of samples after the start.
        given_times: The start and the given sample times, or None if the times are drawn.
        is_start_sampled: Whether the outputs at the start are measured.
        fixed_mask: The variables that have a nominal value.
    """

    def __init__(
        self, problem: RankProblem, options: SamplingOptions, rng: np.random.Generator
    ) -> None:
        self.problem, self.options, self.rng = problem, options, rng
        nominal_values, times, self._inputs = problem.constraints or SamplingConstraints({})
        self._varying_mask = np.array(problem.is_input_varying, bool)
        self.fixed_mask = np.array([x in nominal_values for x in problem.variables], bool)
        medians = _get_default_values(problem) | dict(nominal_values)
        self._medians = np.array([medians.get(x, 1.0) for x in problem.variables], float)
        self.is_start_sampled = times is None or 0 in times
        self.given_times = None if times is None else np.unique(np.r_[0.0, times])
        if self.given_times is None:
            self.sample_count = _choose_sample_count(problem, options)
        else:
            self.sample_count = len(self.given_times) - 1
        self.system = _build_sensitivity_system(problem)

    @property
    def is_random(self) -> bool:
        """Whether two draws can differ."""
        has_free_inputs = self._inputs is None and len(self._varying_mask) > 0
        return self.given_times is None or has_free_inputs or not self.fixed_mask.all()

    def draw_initial(self) -> TrajectorySpec:
        """Return the first trajectory, which is near the median values and has positive inputs."""
        options = self.options
        values = self._draw_values(self._medians, options.initial_spread)
        input_levels = self._draw_input_levels(1.0, 1, is_positive=True)
        return TrajectorySpec(
            values, input_levels, options.initial_horizon, options.initial_grading
        )

    def draw_independent(self) -> TrajectorySpec:
        options, rng = self.options, self.rng
        input_std = rng.uniform(*options.input_std_range)
        hold_samples = int(rng.integers(1, options.max_hold_samples + 1))
        input_levels = self._draw_input_levels(input_std, hold_samples)
        values = self._draw_values(self._medians, rng.uniform(*options.spread_range))
        horizon = np.exp(rng.uniform(*np.log(options.horizon_range)))
        return TrajectorySpec(values, input_levels, horizon, rng.uniform())

    def draw_mutation(self, parent: TrajectorySpec) -> TrajectorySpec:
        """Return a random trajectory near `parent`."""
        options, rng = self.options, self.rng
        new_levels = self.draw_independent().input_levels
        is_redrawn = rng.random((self.sample_count + 1, 1)) < options.level_mutation_probability
        return TrajectorySpec(
            self._draw_values(parent.values, options.mutation_spread),
            np.where(is_redrawn & self._varying_mask, new_levels, parent.input_levels),
            parent.horizon * np.exp(rng.normal(*options.horizon_mutation)),
            parent.grading,
        )

    def move_into_domain(self, spec: TrajectorySpec) -> TrajectorySpec | None:
        """Return a trajectory near `spec` at whose start the model is defined, or None."""
        # The search changes the values, and a factor on the magnitude of each input.
        input_count = len(self._varying_mask)
        start = np.r_[spec.values, np.ones(input_count)]
        free_mask = np.r_[~self.fixed_mask, np.full(input_count, self._inputs is None)]

        def convert_point(point: np.ndarray) -> TrajectorySpec:
            if point is start:
                return spec
            values, factors = np.split(point, [len(spec.values)])
            return spec._replace(values=values, input_levels=np.abs(spec.input_levels) * factors)

        def check_point(point: np.ndarray) -> DomainCheck:
            evaluation = self._evaluate_start(convert_point(point))
            arrays = evaluation.state, evaluation.derivative, evaluation.output
            nonfinite_count = sum(int(np.sum(~np.isfinite(array))) for array in arrays)
            return DomainCheck(nonfinite_count, np.asarray(evaluation.saturation))

        point = self.options.domain_search.find_point(start, check_point, self.rng, free_mask)
        return None if point is None else convert_point(point)

    def estimate_rates(self, spec: TrajectorySpec) -> tuple[float, float]:
        """Return the median and the largest relative rate of change of a state at the start."""
        evaluation = self._evaluate_start(spec)
        scales = estimate_state_scales(evaluation.state[0])
        jacobian = np.abs(np.nan_to_num(evaluation.jacobian[0], posinf=0, neginf=0))
        coupling_rates = (jacobian * scales / scales[:, None]).max(axis=1)
        rates = np.maximum(coupling_rates, np.abs(evaluation.derivative[0]) / scales)
        rates = rates[rates > 0] if rates.any() else np.ones(1)
        return float(np.median(rates)), float(rates.max())

    def build_arguments(
        self, spec: TrajectorySpec, end_time: float, log_interval_ratio: float = 0.0
    ) -> TrajectoryArguments:
        """Return the arguments of `spec`, on the given times or on a geometric grid to `end_time`.

        The last interval of that grid is exp(`log_interval_ratio`) times the first.
        """
        sample_times = self.given_times
        if sample_times is None:
            intervals = np.exp(np.linspace(0, log_interval_ratio, self.sample_count))
            sample_times = np.r_[0, np.cumsum(intervals)]
            sample_times *= end_time / sample_times[-1]
        half_indices = np.arange(2 * self.sample_count + 1) / 2
        times = np.interp(half_indices, np.arange(len(sample_times)), sample_times)
        zoh_inputs, signal_constants = np.repeat(spec.input_levels, 2, axis=1)[:, :-1], []
        if self._inputs is not None:
            row_indices = np.searchsorted(self._inputs.times, times, side="right") - 1
            zoh_inputs = np.broadcast_to(self._inputs.zoh_inputs[row_indices], zoh_inputs.shape)
            signal_constants = self._inputs.signal_constants
        parameter_map = self.problem.parameter_map
        return TrajectoryArguments(parameter_map, spec.values, times, zoh_inputs, signal_constants)

    def _draw_values(self, medians: np.ndarray, spread: float) -> np.ndarray:
        factors = self.rng.lognormal(0, spread, len(medians))
        return np.where(self.fixed_mask, medians, medians * factors)

    def _draw_input_levels(
        self, std: float, hold_samples: int, *, is_positive: bool = False
    ) -> np.ndarray:
        """Return input levels. Unless `is_positive`, half of the draws have both signs."""
        level_count = self.sample_count + 1
        shape = self.problem.experiment_count, level_count, len(self._varying_mask)
        levels = self.rng.normal(0, std, shape)
        if self.rng.random() < 0.5 or is_positive:
            levels = np.exp(levels / 2)
        held_levels = np.repeat(levels, hold_samples, axis=1)[:, :level_count]
        return np.where(self._varying_mask, held_levels, levels[:, :1])

    def _evaluate_start(self, spec: TrajectorySpec) -> PointEvaluation:
        unused_states = np.zeros((self.problem.experiment_count, len(self.problem.model.states)))
        arguments = self.build_arguments(spec, 1.0)
        return jax.device_get(evaluate_point(self.system, arguments, 0, unused_states))


def compute_max_sample_count(problem: RankProblem) -> int:
    """Return the largest number of given times whose sensitivities stay within the limits."""
    block_row_count = max(problem.block_row_count, 1)
    # The grid has two times for each sample.
    row_count = 2 * problem.experiment_count * max(len(problem.model.states), block_row_count)
    if problem.is_accessibility:  # Each sample adds a column for each input.
        return math.isqrt(MAX_SENSITIVITY_ENTRIES // (row_count * block_row_count))
    return min(MAX_SAMPLES, MAX_SENSITIVITY_ENTRIES // (row_count * (len(problem.unknowns) + 1)))


def _choose_sample_count(problem: RankProblem, options: SamplingOptions) -> int:
    parameter_count = len(problem.unknowns) - problem.state_column_count
    column_count = len(problem.model.states) + parameter_count
    if column_count <= options.max_dense_columns and not problem.is_accessibility:
        return options.extra_sample_count + column_count
    row_count = options.oversampling_factor * column_count
    return options.extra_sample_count + row_count // problem.block_row_count


def _get_default_values(problem: RankProblem) -> dict[ParameterId, float]:
    """Return the nonzero values of the model's own pytree of parameters."""
    model = problem.model
    if model.values is None:
        return {}
    pairs = zip(model.parameters, np.nan_to_num(model.values).tolist(), strict=True)
    return {ParameterId(name): value for name, value in pairs if value}


def _build_sensitivity_system(problem: RankProblem) -> SensitivitySystem:
    model, inputs = problem.model, problem.constraints and problem.constraints.inputs
    signal = inputs.signal if inputs else None
    variable_indices = {variable: index for index, variable in enumerate(problem.variables)}
    if problem.is_accessibility:
        columns = np.flatnonzero(problem.is_input_varying).tolist()
    else:
        columns = [variable_indices[unknown] for unknown in problem.unknowns]
    return SensitivitySystem(
        DrivenField.create_dynamics(model, signal),
        DrivenField(model.h, signal),
        tuple(variable_indices[x] for x in problem.parameter_map.structure.identifiers),
        tuple(columns),
        problem.is_accessibility,
    )
