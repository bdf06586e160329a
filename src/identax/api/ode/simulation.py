"""Trajectories of a model, and their sensitivities."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from identax._jax.tracing import get_array_namespace, is_traced
from identax.api.entry_point import entry_point
from identax.api.ode.arguments import InputArgument
from identax.api.ode.request import (
    DEFAULT_MAX_STEPS,
    DEFAULT_TOLERANCE,
    SimulationRequest,
    read_simulation_request,
)
from identax.api.result import StatusResult
from identax.common.status import Status, emit_warning, select_status
from identax.common.summary import format_names
from identax.common.types import ArrayInput, NamedInput, NumericArray
from identax.data.spelling import unify_spellings
from identax.ode.model import ODEModel
from identax.ode.problem import compute_magnitudes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trajectory(StatusResult):
    """A solution at the requested times, in their order. After a failure it is NaN.

    Attributes:
        t: The times.
        states, outputs: One row for each time, in the order of `model.states` and `model.outputs`.
    """

    t: Float[Array, " times"]
    states: Float[Array, "times states"]
    outputs: Float[Array, "times outputs"]
    state_names: tuple[str, ...] = eqx.field(static=True)
    output_names: tuple[str, ...] = eqx.field(static=True)

    @unify_spellings
    def __getitem__(self, name: Any) -> Any:
        """Return one state or output by name, or elements of a batch."""
        if not isinstance(name, str):
            return super().__getitem__(name)
        if name in self.state_names:
            return self.states[..., self.state_names.index(name)]
        if name in self.output_names:
            return self.outputs[..., self.output_names.index(name)]
        raise KeyError(f"{name!r} is none of {format_names(self.state_names + self.output_names)}")

    def plot(self) -> "Figure":
        """Plot each output against time, or each state if there are no outputs."""
        from identax.plotting.curves import plot_curves

        self._require_unbatched()
        if self.output_names:
            return plot_curves(self.t, self.outputs[..., None], self.output_names)
        return plot_curves(self.t, self.states[..., None], self.state_names)

    def _list_names(self) -> tuple[object, ...]:
        return self.state_names + self.output_names

    def _get_columns(self) -> dict[str, Array]:
        return {name: self[name] for name in self.output_names or self.state_names}

    def _format_rows(self) -> dict[str, str]:
        return {
            **({"status": "complete"} if self.converged else self._format_status()),
            "times": f"{self.t.shape[-1]} from {np.min(self.t):g} to {np.max(self.t):g}",
            "states": format_names(self.state_names),
            "outputs": format_names(self.output_names),
        }


class Sensitivities(StatusResult):
    """The derivatives of a trajectory in its initial state and parameters.

    Attributes:
        trajectory: The trajectory itself.
        states, outputs: Their derivatives, with the unknowns along the last axis.
        names: The unknowns: the states, for their initial values, and then the parameters.
        values: Their values.
    """

    trajectory: Trajectory
    states: Float[Array, "times states unknowns"]
    outputs: Float[Array, "times outputs unknowns"]
    values: Float[Array, " unknowns"]
    names: tuple[str, ...] = eqx.field(static=True)

    def plot(self) -> "Figure":
        """Plot the sensitivity of each output to a relative change in each unknown."""
        from identax.plotting.curves import plot_curves

        self._require_unbatched()
        labels = [f"sensitivity of {name}" for name in self.trajectory.output_names]
        relative = self.outputs * compute_magnitudes(self.values)[None, None]
        return plot_curves(self.trajectory.t, relative, labels, self.names)

    def _get_columns(self) -> dict[str, Array]:
        outputs = self.trajectory.output_names
        return {
            f"d{output}/d{name}": self.outputs[..., i, k]
            for i, output in enumerate(outputs)
            for k, name in enumerate(self.names)
        }

    def _format_rows(self) -> dict[str, str]:
        return {**self.trajectory._format_rows(), "unknowns": format_names(self.names)}


@entry_point
def simulate(
    model: ODEModel,
    t: ArrayInput,
    x0: NamedInput,
    parameters: NamedInput | PyTree = None,
    u: InputArgument = None,
    *,
    u_times: ArrayInput | None = None,
    t0: ArrayInput = 0.0,
    stiff: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> Trajectory:
    """Return a model's states and outputs at the times `t`.

    It composes with `jit`, `vmap` and `grad`, in the times and inputs too.

    Args:
        model: The model.
        t: The times, in any order.
        x0: The state at time `t0`, by name or in order. A scheme's other species start at zero.
        parameters: By name, in order, or as a pytree like the model's own, which is the default.
        u: A JAX function of time, constants, or a row of samples for each time, which are held
            until the next. A dict gives each input by name, in any of these forms.
        u_times: The times of those samples, from `t0` on, if they are not `t`; or the times at
            which a function has a short pulse.
        t0: The time of `x0`. It need not be among `t`.
        stiff: By default an implicit solver is used if the explicit one needs too many steps.
        tolerance: The relative error of a step.
        max_steps: The maximum number of steps, besides one for each time.

    >>> decay = ix.ODEModel.from_equations({"x": "-k*x"})
    >>> print(np.round(ix.simulate(decay, [1, 2], {"x": 8}, {"k": np.log(2)})["x"], 6))
    [4. 2.]
    """
    request = read_simulation_request(
        model, t, x0, parameters, u, u_times, t0, stiff, tolerance, max_steps
    )
    trajectory = _create_trajectory(request, *request.solve())
    if message := _format_failure_warning(trajectory, model):
        emit_warning(message)
    return trajectory


@entry_point
def sensitivities(
    model: ODEModel,
    t: ArrayInput,
    x0: NamedInput,
    parameters: NamedInput | PyTree = None,
    u: InputArgument = None,
    *,
    u_times: ArrayInput | None = None,
    t0: ArrayInput = 0.0,
    stiff: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> Sensitivities:
    """Return the derivatives of the states and outputs in the initial state and the parameters.

    The arguments are those of `simulate`. The step control covers the derivatives too.

    >>> decay = ix.ODEModel.from_equations({"x": "-k*x"})
    >>> result = ix.sensitivities(decay, [1], {"x": 8}, {"k": np.log(2)})
    >>> print(result.names, np.round(result.outputs[0, 0], 6))
    ('x', 'k') [ 0.5 -4. ]
    """
    request = read_simulation_request(
        model, t, x0, parameters, u, u_times, t0, stiff, tolerance, max_steps
    )
    states, outputs = request.add_sensitivities().solve()
    trajectory = _create_trajectory(request, states, outputs)
    if message := _format_failure_warning(trajectory, model):
        emit_warning(message)
    arrays = jax.device_put((states[..., 1:], outputs[..., 1:], request.unknowns))
    names = model.states + model.parameters
    return Sensitivities(trajectory._status, trajectory, *arrays, names=names)


def _create_trajectory(
    request: SimulationRequest, states: NumericArray, outputs: NumericArray
) -> Trajectory:
    xp = get_array_namespace(states, outputs)
    is_finite = xp.isfinite(states).all() & xp.isfinite(outputs).all()
    status = xp.where(is_finite, Status.CONVERGED.value, Status.DIVERGED.value).astype(np.int32)
    if is_traced(request.unknowns):
        is_invalid = ~jnp.isfinite(request.unknowns).all()
        status = select_status((is_invalid, Status.INVALID_DATA), (True, status))
    arrays = jax.device_put((status, request.t, states[..., 0], outputs[..., 0]))
    return Trajectory(*arrays, state_names=request.model.states, output_names=request.model.outputs)


def _format_failure_warning(trajectory: Trajectory, model: ODEModel) -> str | None:
    if is_traced(trajectory) or trajectory.converged:
        return None
    is_failed = ~np.isfinite(np.hstack([trajectory.states, trajectory.outputs])).all(axis=1)
    onset = f" from t = {np.asarray(trajectory.t)[is_failed].min():g}" if is_failed.any() else ""
    cause = "; an event or a switch may chatter there" if model.has_branches() else ""
    return f"the result is not finite{onset}: {trajectory.status}{cause}"
