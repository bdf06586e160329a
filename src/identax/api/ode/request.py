"""One simulation, from a user's arguments to columns of states and outputs."""

from functools import partial
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from identax._jax.tracing import get_array_namespace, is_traced
from identax.api.ode.arguments import (
    InputArgument,
    read_parameters,
    read_schedule,
    read_state,
    require_ode_model,
)
from identax.common.types import ArrayInput, NamedInput, NumericArray
from identax.common.validation import validate_bool, validate_integer
from identax.data.arrays import read_times, validate_positive
from identax.data.table import require_same_rows
from identax.ode.fields import ForwardSensitivityField, VectorField
from identax.ode.model import ODEModel
from identax.ode.problem import (
    AssembledProblem,
    InitialValueProblem,
    IntegrationGrid,
    assemble_problem,
    compute_magnitudes,
)
from identax.ode.solve import solve_explicit_trial, solve_ode
from identax.ode.system import DrivenField

# The defaults that `simulate`, `sensitivities` and the functions that forward to them share.
DEFAULT_TOLERANCE = 1e-10
DEFAULT_MAX_STEPS = 1_000_000


class SimulationOptions(TypedDict, total=False):
    """The keyword-only arguments of `simulate`."""

    u_times: ArrayInput | None
    t0: ArrayInput
    stiff: bool | None
    tolerance: float
    max_steps: int


class SimulationRequest(NamedTuple):
    """A validated simulation.

    Attributes:
        sample_indices: The index of each of the times `t` in the grid of `assembled`.
        output_field: h, with the same columns and arguments as the field of `assembled`.
    """

    model: ODEModel
    t: Float[NumericArray, " samples"]
    sample_indices: Int[NumericArray, " samples"]
    assembled: AssembledProblem
    output_field: VectorField

    @property
    def problem(self) -> InitialValueProblem:
        return self.assembled.problem

    @property
    def unknowns(self) -> Float[NumericArray, " unknowns"]:
        """The initial state, and then the parameters."""
        x0, (parameters, _) = self.problem.y0[:, 0], self.problem.args
        return get_array_namespace(x0, parameters).concatenate([x0, parameters])

    @property
    def units(self) -> Float[NumericArray, " unknowns"]:
        """The typical magnitude of each of the `unknowns`."""
        state_scales, (parameters, _) = self.assembled.scale.rows, self.problem.args
        xp = get_array_namespace(state_scales, parameters)
        return xp.concatenate([state_scales, compute_magnitudes(parameters)])

    def add_sensitivities(self, unknown_indices: np.ndarray | None = None) -> "SimulationRequest":
        """Return the request that also computes the sensitivities to all or some `unknowns`."""
        units, seeds = self.units, np.eye(len(self.units))
        if unknown_indices is not None:
            units, seeds = units[unknown_indices], seeds[:, unknown_indices]
        x0_seeds, parameter_seeds = np.split(seeds, [len(self.model.states)])
        xp = get_array_namespace(self.problem.y0, units)
        return self._replace(
            assembled=self.assembled.add_sensitivities(
                x0_seeds, (parameter_seeds, None), units, xp
            ),
            output_field=ForwardSensitivityField(self.output_field, len(units)),
        )

    def solve(
        self,
    ) -> tuple[Float[Array, "samples states columns"], Float[Array, "samples outputs columns"]]:
        """Return the states and the outputs at the times `t`."""
        states = solve_states(self.assembled)
        outputs = _compute_outputs(self.output_field, self.problem, states)
        xp = get_array_namespace(states, outputs, self.sample_indices)
        return xp.asarray(states)[self.sample_indices], xp.asarray(outputs)[self.sample_indices]

    def is_stiff(self) -> bool:
        """Return whether `solve` uses the implicit solver. The arguments must not be traced."""
        if self.assembled.method.stiff is not None:
            return self.assembled.method.stiff
        return not _is_complete(solve_explicit_trial(*self.assembled))


def read_simulation_request(
    model: ODEModel,
    t: ArrayInput,
    x0: NamedInput,
    parameters: NamedInput | PyTree,
    u: InputArgument,
    u_times: ArrayInput | None = None,
    t0: ArrayInput = 0.0,
    stiff: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> SimulationRequest:
    """Validate the arguments of `simulate`."""
    require_ode_model(model)
    require_same_rows({"t": t, "u": u} if u_times is None else {"u_times": u_times, "u": u})
    t, initial_state = read_times(t, "t"), read_state(model, x0)
    parameter_values = read_parameters(model, parameters)
    times, sample_indices, zoh_inputs, signal, constants, is_valid = read_schedule(
        model.inputs, t, u, u_times, t0
    )
    if is_traced(is_valid):
        initial_state = jnp.where(is_valid, initial_state, jnp.nan)
    if is_traced(initial_state, parameter_values):
        times = jnp.asarray(times)  # A NumPy span would be a literal, and so part of the program.
    field = DrivenField.create_dynamics(model, signal)
    has_constant_inputs = not is_traced(zoh_inputs) and bool(np.all(zoh_inputs == zoh_inputs[:1]))
    assembled = assemble_problem(
        field,
        IntegrationGrid(times, sample_indices, zoh_inputs),
        initial_state,
        (parameter_values, constants),
        tolerance=validate_positive(tolerance, "tolerance"),
        max_steps=float(validate_integer(max_steps, "max_steps", 1)),
        stiff=None if stiff is None else validate_bool(stiff, "stiff"),
        is_time_dependent=field.is_time_dependent,
        has_constant_inputs=has_constant_inputs,
    )
    return SimulationRequest(model, t, sample_indices, assembled, DrivenField(model.h, signal))


def solve_states(assembled: AssembledProblem) -> Float[Array, "times states columns"]:
    """Return the values of `solve_ode`, without compiling a solver that is known to be unused.

    Stiffness is known where the values are concrete: in an eager call, also under `grad`.
    """
    field, method, *arrays = assembled
    if method.stiff is not None:
        return solve_ode(*assembled).values
    primals = jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, arrays)
    if is_traced(primals) or is_traced(trial := solve_explicit_trial(field, method, *primals)):
        return solve_ode(*assembled).values

    is_stiff, is_differentiated = not _is_complete(trial), is_traced(arrays)
    if not is_stiff and not is_differentiated:
        return trial
    values = solve_ode(*assembled._replace(method=method._replace(stiff=is_stiff))).values
    # As in `solve_ode`, the explicit solution is kept up to where it stopped.
    return values if is_differentiated else jnp.where(jnp.isnan(trial), values, trial)


def _is_complete(values: Float[Array, "times states columns"]) -> bool:
    return bool(np.isfinite(np.asarray(values)[-1]).all())


@partial(jax.jit, static_argnums=0)
def _compute_outputs(
    output_field: VectorField, problem: InitialValueProblem, states: Array
) -> Array:
    compute_at_times = jax.vmap(output_field, (0, 0, 0, None))
    return compute_at_times(jnp.asarray(problem.times), states, problem.zoh_inputs, problem.args)
