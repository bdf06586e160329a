"""SERC's matrix at given values, for sweeps and derivatives."""

from collections.abc import Iterable
from typing import Unpack, get_args

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from identax._jax.tracing import is_traced
from identax.api.entry_point import entry_point
from identax.api.ode.arguments import InputArgument
from identax.api.ode.request import (
    SimulationOptions,
    SimulationRequest,
    read_simulation_request,
    solve_states,
)
from identax.common.status import Status, emit_warning
from identax.common.types import ArrayInput, NamedInput
from identax.common.validation import require_known, validate_names
from identax.data.arrays import read_times
from identax.ode.model import ODEModel
from identax.structural.problem import Property


@entry_point
def sensitivity_matrix(
    model: ODEModel,
    t: ArrayInput,
    x0: NamedInput,
    parameters: NamedInput | PyTree = None,
    u: InputArgument = None,
    *,
    of: Property = "identifiability",
    known: Iterable[str] | None = (),
    **options: Unpack[SimulationOptions],
) -> Float[Array, "rows unknowns"]:
    """Return the matrix whose rank SERC tests, along one trajectory.

    It composes with `jit`, `vmap` and `grad`. The first arguments and the `options` are those
    of `simulate`.

    Args:
        of: For identifiability, a row is one output at one time, and a column its response to a
            relative change in an initial state or a parameter. For observability the columns
            are the states alone. For accessibility a row is the response of the last state to one
            input from one time to the next.
        known: The names whose columns are omitted.

    >>> decay = ix.ODEModel.from_equations({"x": "-k*x"}, {"y": "c*x"})
    >>> matrix = ix.sensitivity_matrix(decay, [0, 1, 2, 3], {"x": 1}, {"k": 0.5, "c": 2})
    >>> matrix.shape, int(np.linalg.matrix_rank(matrix, rtol=1e-8))
    ((4, 3), 2)
    """
    require_known([of], get_args(Property), "of", "properties")
    request = read_simulation_request(model, t, x0, parameters, u, **options)
    names = model.states + model.parameters
    known = validate_names(() if known is None else known, "known")
    require_known(known, names, "known", "states and parameters")
    if of == "accessibility":
        u_times = options.get("u_times")
        interval_count = len(request.t) + (
            0 if u_times is None else len(read_times(u_times, "u_times"))
        )
        matrix = _compute_input_responses(request)[: interval_count * len(model.inputs)]
    else:
        _, outputs = request.add_sensitivities().solve()
        matrix = (outputs[..., 1:] * request.units[None, None]).reshape(-1, len(names))
    unknowns = names if of == "identifiability" else model.states
    columns = [index for index, name in enumerate(unknowns) if name not in known]
    matrix = matrix[:, np.array(columns, int)]
    if not is_traced(matrix) and not np.isfinite(matrix).all():
        emit_warning(f"the matrix is not finite: {Status.DIVERGED}")
    return jax.device_put(matrix)


def _compute_input_responses(request: SimulationRequest) -> Float[Array, "rows states"]:
    """Return the derivative of the final state in each input on each interval of the grid."""
    assembled = request.assembled
    method = assembled.method._replace(interpolate=False)

    def compute_final_state(zoh_inputs: Array) -> Array:
        problem = assembled.problem._replace(zoh_inputs=zoh_inputs)
        return solve_states(assembled._replace(method=method, problem=problem))[-1, :, 0]

    jacobian = jax.jacrev(compute_final_state)(assembled.problem.zoh_inputs)
    return jacobian.reshape(len(request.model.states), -1).T
