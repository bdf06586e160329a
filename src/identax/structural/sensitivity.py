"""The compiled part of SERC: sensitivities along one trajectory of each experiment."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from identax.common.types import NumericArray
from identax.ode.fields import (
    AugmentedState,
    ForwardSensitivityField,
    StateMap,
    compute_directional_derivatives,
)
from identax.ode.inspection import compute_saturation
from identax.ode.integrator import IntegrationResult, integrate_adaptive
from identax.ode.jump_system import JumpSystem
from identax.ode.problem import (
    AssembledProblem,
    IntegrationGrid,
    assemble_problem,
    compute_magnitudes,
)
from identax.ode.step_control import IntegratorOptions
from identax.ode.switches import Modes
from identax.ode.system import DrivenField
from identax.parameters.parameter_map import ParameterMap


class SensitivitySystem(NamedTuple):
    """The static part of a problem, for which the functions here are compiled once.

    Attributes:
        variable_indices: The index among the problem's variables of each free parameter of its map.
        columns: The indices of the unknowns among the variables. For accessibility, those of the
            varying inputs among the inputs.
    """

    f: DrivenField
    h: DrivenField
    variable_indices: tuple[int, ...]
    columns: tuple[int, ...]
    is_accessibility: bool


class TrajectoryArguments(NamedTuple):
    """The numbers that define one trajectory of each experiment.

    Attributes:
        values: Those of the problem's variables.
        times: The start and the samples at the even indices, with a midpoint between each two.
        zoh_inputs: The inputs from each time until the next.
        signal_constants: The arrays that a given function of time closes over.
    """

    parameter_map: ParameterMap
    values: Float[NumericArray, " variables"]
    times: Float[NumericArray, " times"]
    zoh_inputs: Float[NumericArray, "experiments times inputs"]
    signal_constants: list[Array]


class PointEvaluation(NamedTuple):
    """x, ẋ, y, ∂f/∂x and the result of `compute_saturation`, at one time of each experiment."""

    state: Float[Array, "experiments states"]
    derivative: Float[Array, "experiments states"]
    output: Float[Array, "experiments outputs"]
    jacobian: Float[Array, "experiments states states"]
    saturation: Float[Array, "experiments terms"]


class TrajectorySensitivities(NamedTuple):
    """The result of an integration, with NaN from where it failed.

    Attributes:
        blocks: The matrix rows at the start and at each sample. For identifiability and
            observability a block is ∂y/∂ log θ. For accessibility it is the transpose of ∂x/∂u,
            for a change in the inputs over each sample interval: the integral of Φ(t, τ) B(τ)
            there, with each state divided by its scale.
    """

    blocks: Float[NumericArray, "experiments samples rows unknowns"]
    states: Float[NumericArray, "experiments times states"]
    step_counts: Int[NumericArray, " experiments"]


def apply_parameter_map(
    system: SensitivitySystem, parameter_map: ParameterMap, values: NumericArray
) -> tuple[Float[Array, "experiments states"], Float[Array, " parameters"]]:
    """Return the initial states and the model's parameters, for `values` of the variables."""
    mapped = parameter_map.apply(jnp.asarray(values)[np.array(system.variable_indices, int)])
    return mapped.initial_state, mapped.parameters[0]


@partial(jax.jit, static_argnums=0)
def evaluate_point(
    system: SensitivitySystem, arguments: TrajectoryArguments, time_index: int, states: NumericArray
) -> PointEvaluation:
    """Evaluate the model at `time_index` and `states`. At index 0, `states` is not used."""
    initial_states, p = apply_parameter_map(system, arguments.parameter_map, arguments.values)
    t = arguments.times[time_index]
    right_limit = t + 1e-30 * arguments.times[-1]  # The solver evaluates f just after time zero.

    def evaluate_experiment(x: Array, zoh_inputs: Array) -> PointEvaluation:
        args = x[:, None], zoh_inputs[time_index], (p, arguments.signal_constants)
        return PointEvaluation(
            state=x,
            derivative=system.f(right_limit, *args)[:, 0],
            output=system.h(right_limit, *args)[:, 0],
            jacobian=system.f.compute_jacobian(right_limit, *args),
            saturation=compute_saturation(lambda: (system.f(t, *args), system.h(t, *args))),
        )

    states = jnp.where(time_index == 0, initial_states, states)
    return jax.vmap(evaluate_experiment)(states, jnp.asarray(arguments.zoh_inputs))


@partial(jax.jit, static_argnums=(0, 1))
def integrate_sensitivities(
    system: SensitivitySystem,
    stiff: bool,
    arguments: TrajectoryArguments,
    options: IntegratorOptions,
) -> TrajectorySensitivities:
    """Integrate each experiment with its forward sensitivities."""
    apply_map = partial(apply_parameter_map, system, arguments.parameter_map)
    values, times = jnp.asarray(arguments.values), jnp.asarray(arguments.times)
    initial_states, p = apply_map(values)
    args = p, arguments.signal_constants

    def integrate_problem(
        field: DrivenField | _PerturbedInputField,
        x0: Array,
        zoh_inputs: PyTree,
        field_args: PyTree,
        x0_seeds: Array,
        args_seeds: PyTree,
    ) -> tuple[IntegrationResult, AssembledProblem]:
        grid = IntegrationGrid(times, jnp.arange(0, len(times), 2), zoh_inputs)
        joint = assemble_problem(
            field,
            grid,
            x0,
            field_args,
            tolerance=options.tolerance,
            max_steps=options.max_steps,
            stiff=stiff,
            is_time_dependent=system.f.is_time_dependent,
            has_constant_inputs=False,
        ).add_sensitivities(x0_seeds, args_seeds, np.ones(x0_seeds.shape[-1]))
        # One run without step size limits: SERC estimates the error from a second, coarser run.
        result = integrate_adaptive(
            joint.field, *joint.problem, joint.scale, options, stiff=stiff, method=joint.method
        )
        return result, joint

    if system.is_accessibility:

        def integrate_input_sensitivities(
            experiment: tuple[Array, Array],
        ) -> TrajectorySensitivities:
            x0, zoh_inputs = experiment
            interval_count, input_count = len(times) // 2, zoh_inputs.shape[1]
            interval_indices = jnp.minimum(np.arange(len(times)) // 2, interval_count - 1)
            offsets = jnp.zeros((interval_count, input_count))
            varying_inputs = np.eye(input_count)[:, list(system.columns)]
            offset_seeds = jnp.kron(jnp.eye(interval_count), varying_inputs)
            offset_seeds = offset_seeds.reshape(interval_count, input_count, -1)
            (solution, step_count, *_), joint = integrate_problem(
                _PerturbedInputField(system.f),
                x0,
                (zoh_inputs, interval_indices),
                (args, offsets),
                jnp.zeros((len(x0), offset_seeds.shape[-1])),
                (None, offset_seeds),
            )
            blocks = solution[::2, :, 1:].mT / joint.scale.rows[None, None, :]
            return TrajectorySensitivities(blocks, solution[..., 0], step_count)

        return lax.map(integrate_input_sensitivities, (initial_states, arguments.zoh_inputs))

    directions = compute_magnitudes(values)[:, None] * np.eye(len(values))[:, list(system.columns)]
    _, (state_seeds, parameter_seeds) = compute_directional_derivatives(
        apply_map, (values,), (directions,)
    )

    def integrate_output_sensitivities(
        experiment: tuple[Array, Array, Array],
    ) -> TrajectorySensitivities:
        x0, x0_seeds, zoh_inputs = experiment
        (solution, step_count, *_), joint = integrate_problem(
            system.f, x0, zoh_inputs, args, x0_seeds, (parameter_seeds, None)
        )
        observe = jax.vmap(ForwardSensitivityField(system.h, len(system.columns)), (0, 0, 0, None))
        outputs = observe(times[::2], solution[::2], zoh_inputs[::2], joint.problem.args)
        # Adding zero times the output and a state makes a block NaN where either is not finite.
        blocks = outputs[..., 1:] + 0 * (outputs[..., :1] + solution[::2, :1, :1])
        return TrajectorySensitivities(blocks, solution[..., 0], step_count)

    experiments = initial_states, state_seeds, arguments.zoh_inputs
    return lax.map(integrate_output_sensitivities, experiments)


@dataclasses.dataclass(frozen=True)
class _PerturbedInputField:
    """A vector field whose inputs have a separate offset in each sample interval.

    `zoh_inputs` is (inputs, interval index), and `args` is (the arguments of `field`, the offsets).
    """

    field: DrivenField

    def _apply_offset(self, zoh_inputs: tuple, args: tuple) -> tuple[Array, tuple]:
        (inputs, interval_index), (field_args, offsets) = zoh_inputs, args
        return inputs + offsets[interval_index], field_args

    def __call__(
        self, t: Array, y: AugmentedState, zoh_inputs: tuple, args: tuple
    ) -> AugmentedState:
        return self.field(t, y, *self._apply_offset(zoh_inputs, args))

    def compute_modes(self, t: Array, y: AugmentedState, zoh_inputs: tuple, args: tuple) -> Modes:
        return self.field.compute_modes(t, y, *self._apply_offset(zoh_inputs, args))

    def create_jump_system(
        self, state_count: int, arguments: PyTree, is_perturbed: PyTree
    ) -> JumpSystem:
        is_perturbed = True, is_perturbed[1][0]
        return self.field.create_jump_system(
            state_count, self._apply_offset(*arguments), is_perturbed
        )

    def map_state(self, function: StateMap, y: AugmentedState, arguments: PyTree) -> AugmentedState:
        return self.field.map_state(function, y, self._apply_offset(*arguments))

    def compute_jacobian(
        self, t: Array, y: AugmentedState, zoh_inputs: tuple, args: tuple
    ) -> Array:
        return self.field.compute_jacobian(t, y, *self._apply_offset(zoh_inputs, args))
