"""The simulator of an ODE model in the experiments of a dataset."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from identax.common.types import NumericArray
from identax.data.dataset import Dataset, ExperimentInputs, Outputs
from identax.data.parameter_tree import ParameterTree
from identax.inference.simulator import OutputSensitivities, Simulator
from identax.ode.fields import ForwardSensitivityField, VectorField
from identax.ode.model import ODEModel
from identax.ode.problem import (
    AssembledProblem,
    InitialValueProblem,
    assemble_problem,
    compute_magnitudes,
    merge_time_grids,
)
from identax.ode.reverse_mode import solve_ode_in_reverse_mode
from identax.ode.solve import solve_ode
from identax.ode.system import DrivenField, InputSignal
from identax.parameters.parameter_map import ExperimentParameters, ParameterMap
from identax.parameters.transform import Vector

# One experiment's values at the sample times. Sensitivities follow them along the last axis.
Samples = Float[Array, "times signals augmented"]


class ODESimulator(Simulator):
    """Integrates each experiment, with forward sensitivities under error control.

    Attributes:
        dynamics, observer: f and h of the model, with the inputs that are functions of time.
        signal_indices: The index of each measured column among the outputs and then the states.
        typical_values: The magnitude of each free parameter, which scales its sensitivities.
        stiff: Whether to use the implicit solver, or None to try the explicit one first.
        max_steps: The number of steps after which an integration has failed.
        error_growth: The error of a solution, as a multiple of the `tolerance` of one step.
        min_relative_magnitude: A parameter counts as at least this fraction of its typical value.
    """

    dynamics: DrivenField = eqx.field(static=True)
    observer: DrivenField = eqx.field(static=True)
    signal_indices: tuple[int, ...] = eqx.field(static=True)
    typical_values: Float[NumericArray, " parameters"]
    stiff: bool | None = eqx.field(static=True)
    tolerance: float = eqx.field(static=True)
    max_steps: float = 1e5
    error_growth: float = eqx.field(static=True, default=10.0)
    min_relative_magnitude: float = eqx.field(static=True, default=1e-3)

    @classmethod
    def create(
        cls,
        model: ODEModel,
        signal: InputSignal | None,
        signal_indices: tuple[int, ...],
        typical_values: NumericArray,
        stiff: bool | None,
        tolerance: float,
    ) -> "ODESimulator":
        dynamics = DrivenField.create_dynamics(model, signal)
        observer = DrivenField(model.h, signal)
        return cls(dynamics, observer, signal_indices, typical_values, stiff, tolerance)

    @property
    def relative_error(self) -> float:
        return self.error_growth * self.tolerance

    @property
    def parameter_tree(self) -> ParameterTree | None:
        """The structure of the model's pytree of parameters, if it has one."""
        return getattr(self.dynamics.function, "parameter_tree", None)

    def simulate(self, parameters: ExperimentParameters, dataset: Dataset) -> Outputs:
        def simulate_experiment(index: Array) -> Samples:
            assembled, samples = self._assemble_experiment(parameters, dataset, index)
            return _observe(self.observer, assembled.problem, _solve(assembled), samples)

        return self._map_experiments(simulate_experiment, dataset)[..., 0]

    def simulate_reverse_only(self, parameters: ExperimentParameters, dataset: Dataset) -> Outputs:
        if self.dynamics.events:  # `diffeqsolve` cannot reset a state.
            return self.simulate(parameters, dataset)

        def simulate_experiment(index: Array) -> Samples:
            assembled, samples = self._assemble_experiment(parameters, dataset, index)
            jump_times = _get_jump_times(dataset, index)
            states = solve_ode_in_reverse_mode(*assembled, jump_times=jump_times).values
            return _observe(self.observer, assembled.problem, states, samples)

        return self._map_experiments(simulate_experiment, dataset)[..., 0]

    def linearize(
        self,
        parameter_map: ParameterMap,
        free_values: Vector,
        dataset: Dataset,
        supports_reverse_mode: bool = False,
    ) -> tuple[Outputs, OutputSensitivities]:
        parameters = parameter_map.apply(free_values)
        derivatives = jax.jacfwd(parameter_map.apply)(free_values)
        min_magnitudes = self.min_relative_magnitude * self.typical_values
        magnitudes = compute_magnitudes(jnp.maximum(jnp.abs(free_values), min_magnitudes))
        observer = ForwardSensitivityField(self.observer, len(free_values))

        def linearize_experiment(index: Array) -> Samples:
            assembled, samples = self._assemble_experiment(parameters, dataset, index)
            parameter_seeds = _get_row(derivatives.parameters, index)
            augmented = assembled.add_sensitivities(
                derivatives.initial_state[index], (parameter_seeds, None), magnitudes
            )
            states = _solve(augmented)
            signals = _observe(observer, augmented.problem, states, samples)
            if parameter_map.structure.spec.dead_time is None:
                return signals
            # A longer dead time moves every sample to an earlier time of the solution.
            rates = self._differentiate_in_time(assembled.problem, states[..., :1], samples)
            shifts = _get_row(derivatives.dead_time, index)[None, None]
            return signals.at[..., 1:].add(-rates * shifts)

        augmented = self._map_experiments(linearize_experiment, dataset)
        return augmented[..., 0], jnp.moveaxis(augmented[..., 1:], -1, 0)

    def _assemble_experiment(
        self, parameters: ExperimentParameters, dataset: Dataset, index: Array
    ) -> tuple[AssembledProblem, Int[Array, " times"]]:
        """Return one experiment's problem, and the index of each sample in its time grid."""
        inputs, origin = _get_inputs(dataset), dataset.origins[index]
        times = dataset.times[index] - _get_row(parameters.dead_time, index)
        times = jnp.where(times <= origin, origin, times)
        jump_times = _get_jump_times(dataset, index)
        grid = merge_time_grids(
            origin, times, jump_times, inputs.change_times[index], inputs.levels[index]
        )
        # The first constant selects this experiment's row of the input signal.
        constants = [index.astype(float), *inputs.signal_constants]
        assembled = assemble_problem(
            self.dynamics,
            grid,
            parameters.initial_state[index],
            (_get_row(parameters.parameters, index), constants),
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            stiff=self.stiff,
            is_time_dependent=self.dynamics.is_time_dependent,
            has_constant_inputs=not len(jump_times),
        )
        return assembled, grid.sample_indices

    def _differentiate_in_time(
        self, problem: InitialValueProblem, states: Array, samples: Int[Array, " times"]
    ) -> Samples:
        """Return the time derivative of the outputs and states, or zero before the start."""

        def differentiate(t: Array, x: Array, inputs: Array) -> Array:
            def observe(t: Array, x: Array) -> Array:
                return jnp.vstack([self.observer(t, x, inputs, problem.args), x])

            speed = (t > problem.times[0]).astype(float)
            rate = speed * self.dynamics(t, x, inputs, problem.args)
            return jax.jvp(observe, (t, x), (speed, rate))[1]

        return jax.vmap(differentiate)(
            jnp.asarray(problem.times)[samples], states[samples], problem.zoh_inputs[samples]
        )

    def _map_experiments(
        self, function: Callable[[Array], Samples], dataset: Dataset
    ) -> Float[Array, "columns experiments times augmented"]:
        count = len(dataset.times)
        # A batch of one would run both sides of every branch in the solver.
        stacked = (
            jax.vmap(function)(jnp.arange(count)) if count > 1 else function(jnp.array(0))[None]
        )
        return stacked[:, :, list(self.signal_indices)].transpose(2, 0, 1, 3)


def _solve(assembled: AssembledProblem) -> Array:
    field, method, problem, *settings = assembled
    return solve_ode(field, method, problem, *lax.stop_gradient(settings)).values


def _observe(
    observer: VectorField,
    problem: InitialValueProblem,
    states: Array,
    samples: Int[Array, " times"],
) -> Samples:
    """Return the outputs and then the states at the sample times."""
    arguments = problem.times[samples], states[samples], problem.zoh_inputs[samples], problem.args
    return jnp.hstack([jax.vmap(observer, (0, 0, 0, None))(*arguments), states[samples]])


def _get_jump_times(dataset: Dataset, index: Array) -> Array:
    """Return the times at which an experiment's inputs change, or none if they are constant."""
    change_times = jnp.asarray(_get_inputs(dataset).change_times)[index]
    return change_times if len(change_times) > 1 else change_times[:0]


def _get_inputs(dataset: Dataset) -> ExperimentInputs:
    if dataset.inputs is None:
        raise ValueError("an ODESimulator needs a dataset with inputs, even if there are zero")
    return dataset.inputs


def _get_row(rows: Array, index: Array) -> Array:
    """Return an experiment's row, or the only row if all experiments share it."""
    return rows[0] if len(rows) == 1 else rows[index]
