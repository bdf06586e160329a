"""The linear time-invariant model that the behavioral methods take and return."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Complex, Float

from identax._jax.tracing import get_array_namespace, is_traced
from identax.api.entry_point import entry_point
from identax.api.linear.model_arguments import (
    read_initial_states,
    read_input_indices,
    read_input_records,
    read_kernel,
    read_matrices,
    read_offset,
    read_variable_names,
)
from identax.api.linear.model_exchange import (
    export_to_control,
    export_to_scipy,
    import_from_control,
    import_from_scipy,
)
from identax.api.result import BatchedResult
from identax.common.summary import format_numbers
from identax.common.types import NumericArray, TableInput
from identax.common.validation import (
    Column,
    Names,
    require_float64,
    require_known,
    validate_integer,
)
from identax.data.arrays import read_finite_array, validate_positive
from identax.data.table import match_columns
from identax.lti.conversion import CONVERSION_METHODS, convert_to_continuous
from identax.lti.delays import delay_state_space
from identax.lti.frequency import (
    compute_dc_gain,
    compute_poles,
    compute_zeros,
    evaluate_transfer_function,
)
from identax.lti.kernel import compute_balanced_lags
from identax.lti.lags import compute_observability_indices, is_causal_partition, reduce_rows
from identax.lti.realization import Kernel, StateSpace, compute_annihilator, compute_observer_form
from identax.lti.simulation import MAX_SAMPLES, compute_impulse_response, simulate_state_space

if TYPE_CHECKING:
    import control
    from scipy import signal


class LinearModel(BatchedResult):
    """A discrete-time linear model: x⁺ = A x + B u, y = C x + D u, or R(σ) w = 0.

    It stores the representation that it was constructed from, and computes the other on demand.
    Derivatives are with respect to the stored one. Both describe `w - offset`.

    Attributes:
        offset: The constant of each variable, or None.
        dt: The sample time.
        lags: The lag of each row of the kernel.
        inputs: The indices of the inputs among the variables.
        names: The names of the variables, or None.

    Example:
        >>> model = ix.LinearModel([[0.5]], [[1.0]], [[1.0]], [[0.0]])
        >>> model.simulate([1, 0, 0, 0]).tolist()
        [0.0, 1.0, 0.5, 0.25]
    """

    _representation: StateSpace | Kernel
    offset: Float[Array, " variables"] | None
    dt: float = eqx.field(static=True)
    lags: tuple[int, ...] = eqx.field(static=True)
    inputs: tuple[int, ...] = eqx.field(static=True)
    names: Names | None = eqx.field(static=True)

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike | None,
        C: ArrayLike,
        D: ArrayLike | None = None,
        dt: float = 1.0,
        *,
        offset: ArrayLike | None = None,
        names: Sequence[Column] | None = None,
    ) -> None:
        """Construct a model whose variables are its inputs, then its outputs.

        B is None for a model without inputs, and D is zero if it is None.
        """
        require_float64()
        system = read_matrices(A, B, C, D)
        output_count, input_count = system.D.shape
        if is_traced(system.A, system.C):
            self.lags = compute_balanced_lags(len(system.A), output_count)
        else:
            self.lags = compute_observability_indices(np.asarray(system.A), np.asarray(system.C))
        self._representation = jax.device_put(system)
        self.inputs = tuple(range(input_count))
        self.offset = read_offset(offset, input_count + output_count)
        self.names = read_variable_names(names, input_count + output_count)
        self.dt = validate_positive(dt, "dt")

    @classmethod
    def from_kernel(
        cls,
        kernel: ArrayLike,
        inputs: int | Sequence[Column] | None = None,
        dt: float = 1.0,
        *,
        offset: ArrayLike | None = None,
        names: Sequence[Column] | None = None,
    ) -> LinearModel:
        """Return the model R₀ w(t) + R₁ w(t + 1) + … + R_ℓ w(t + ℓ) = 0.

        Args:
            kernel: R, of shape (lag + 1, outputs, variables). A row with a shorter lag ends
                in zeros; a traced kernel with such a row gives NaN.
            inputs: Their columns, or their count, which means the first columns.
            dt: The sample time.
            offset: A constant for each variable.
            names: A name for each variable.
        """
        require_float64()
        coefficients = read_kernel(kernel)
        tap_count, output_count, variable_count = coefficients.shape
        offset = read_offset(offset, variable_count)
        names = read_variable_names(names, variable_count)
        dt = validate_positive(dt, "dt")
        selection = variable_count - output_count if inputs is None else inputs
        input_indices = read_input_indices(selection, names, variable_count, output_count)
        if is_traced(coefficients):
            lags = (tap_count - 1,) * output_count
            has_full_lags = coefficients[-1].any(axis=1).all()
            coefficients = coefficients + jnp.where(has_full_lags, 0.0, jnp.nan)
        else:
            coefficients, lags = reduce_rows(np.asarray(coefficients))
        return create_kernel_model(
            jax.device_put(coefficients), offset, dt, lags, input_indices, names
        )

    @entry_point
    def with_inputs(self, inputs: int | Sequence[Column]) -> LinearModel:
        """Return the same behavior with other variables as its inputs."""
        input_indices = read_input_indices(inputs, self.names, self.variables, len(self.lags))
        model = create_kernel_model(
            self.kernel, self.offset, self.dt, self.lags, input_indices, self.names
        )
        model._require_causal_partition()
        return model

    @property
    def variables(self) -> int:
        """The number of inputs and outputs."""
        return len(self.inputs) + len(self.lags)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The indices of the outputs among the variables."""
        return tuple(i for i in range(self.variables) if i not in self.inputs)

    @property
    def lag(self) -> int:
        """The longest lag of the kernel."""
        return max(self.lags)

    @property
    def order(self) -> int:
        """The number of states."""
        if isinstance(self._representation, StateSpace):
            return self._representation.A.shape[-1]
        return sum(self.lags)

    @property
    def kernel(self) -> Kernel:
        """R, of shape (lag + 1, outputs, variables)."""
        if isinstance(self._representation, StateSpace):
            return compute_annihilator(*self._representation, self.lags)
        return self._representation

    @property
    def state_space(self) -> StateSpace:
        """A, B, C and D; of a model made from a kernel, in observer canonical form."""
        if isinstance(self._representation, StateSpace):
            return self._representation
        self._require_causal_partition()
        return StateSpace(
            *compute_observer_form(self._representation, self.lags, self.inputs, self.outputs)
        )

    @property
    def A(self) -> Float[NumericArray, "order order"]:
        return self.state_space.A

    @property
    def B(self) -> Float[NumericArray, "order inputs"]:
        return self.state_space.B

    @property
    def C(self) -> Float[NumericArray, "outputs order"]:
        return self.state_space.C

    @property
    def D(self) -> Float[NumericArray, "outputs inputs"]:
        return self.state_space.D

    @property
    def dc_gain(self) -> Float[Array, "outputs inputs"]:
        """The steady-state gain C (I − A)⁻¹ B + D, which is not finite with a pole at 1."""
        return compute_dc_gain(self.state_space)

    def poles(self) -> Complex[Array, " order"]:
        """Return the eigenvalues of A, the largest in magnitude first."""
        A = self.A
        return jax.device_put(compute_poles(A, get_array_namespace(A)))

    def zeros(self) -> Complex[np.ndarray, " zeros"]:
        """Return the invariant zeros, the largest in magnitude first. This cannot be traced."""
        require_linear_model(self, "the model")
        return compute_zeros(self.state_space).values

    @entry_point
    def simulate(self, u: TableInput, initial_state: ArrayLike | None = None) -> Any:
        """Return the outputs for these inputs, offsets included, in the format of `u`.

        Args:
            u: One or several records of the inputs; a frame's columns are matched by name. For
                a model without inputs, the number of samples.
            initial_state: The state at the first sample, or one for each record. The default
                is zero.
        """
        require_linear_model(self, "the model")
        system = self.state_space
        inputs, data_format = read_input_records(
            u, self._select_names(self.inputs), len(self.inputs), self.dt
        )
        initial_states = read_initial_states(initial_state, self.order, len(data_format.lengths))
        offset = np.zeros(self.variables) if self.offset is None else self.offset
        offset = get_array_namespace(offset).asarray(offset)[None]
        centered_inputs = inputs - offset[:, np.array(self.inputs, int)]
        outputs = simulate_state_space(system, centered_inputs, data_format.lengths, initial_states)
        output_format = data_format.with_columns(self._get_signal_names(self.outputs, "y"))
        return output_format.restore(outputs + offset[:, np.array(self.outputs)])

    @entry_point
    def step_response(self, samples: int) -> Float[NumericArray, "samples outputs inputs"]:
        """Return the response to a unit step in each input at the first sample, from rest."""
        require_linear_model(self, "the model")
        samples = validate_integer(samples, "samples", 1, MAX_SAMPLES)
        return compute_impulse_response(self.state_space, samples).cumsum(axis=0)

    def frequency_response(
        self, omega: ArrayLike
    ) -> Complex[NumericArray, "*frequencies outputs inputs"]:
        """Return the complex gain at each frequency `omega`, in radians per unit of time."""
        require_linear_model(self, "the model")
        angles = self.dt * read_finite_array(omega, "omega")
        z = get_array_namespace(angles).exp(1j * angles.ravel().astype(complex))
        system = self.state_space
        gain = evaluate_transfer_function(system, z, get_array_namespace(system, z))
        return gain.reshape(*angles.shape, *gain.shape[1:])

    def to_continuous(self, method: str = "zoh") -> StateSpace:
        """Return A, B, C and D in continuous time, for a zero-order hold or by "bilinear"."""
        self._require_unbatched()
        require_known([method], CONVERSION_METHODS, "method", "methods")
        return convert_to_continuous(self.state_space, self.dt, method)

    def to_control(self, continuous: bool | str = False) -> control.StateSpace:
        """Return the model for python-control, which does not store the offset.

        `continuous` is True, or a method of `to_continuous`, for a model in continuous time.
        """
        system, dt = self._convert_for_export(continuous)
        return export_to_control(
            system, dt, self._select_names(self.inputs), self._select_names(self.outputs)
        )

    def to_scipy(self, continuous: bool | str = False) -> signal.StateSpace:
        """Return the model for `scipy.signal`, which stores neither the offset nor the names."""
        return export_to_scipy(*self._convert_for_export(continuous))

    @classmethod
    def from_control(cls, system: control.LTI, dt: float | None = None) -> LinearModel:
        """Return a python-control model with its names.

        A continuous-time system is discretized with a zero-order hold over `dt`. A system with
        states and `system.dt=None` is refused, since its timebase is ambiguous.
        """
        imported = import_from_control(system, dt)
        return cls(*imported.matrices, dt=imported.dt, names=imported.names)

    @classmethod
    def from_scipy(cls, system: signal.lti | signal.dlti, dt: float | None = None) -> LinearModel:
        """Return a `scipy.signal` model, discretized with a zero-order hold over `dt` if needed."""
        imported = import_from_scipy(system, dt)
        return cls(*imported.matrices, dt=imported.dt)

    def _convert_for_export(self, continuous: bool | str) -> tuple[StateSpace, float | None]:
        """Return the matrices, and the sample time, which is None in continuous time."""
        self._require_unbatched()
        if isinstance(continuous, str):
            return self.to_continuous(continuous), None
        return (self.to_continuous(), None) if continuous else (self.state_space, self.dt)

    def _select_names(self, indices: tuple[int, ...]) -> Names | None:
        """Return the names of these variables, or None if the model has no names."""
        return self.names and tuple(self.names[i] for i in indices)

    def _format_labels(self, indices: tuple[int, ...]) -> list[str]:
        """Return the labels of these variables in a summary."""
        return [str(self.names[i]) if self.names else f"column {i}" for i in indices]

    def _get_signal_names(self, indices: tuple[int, ...], default_prefix: str) -> Names:
        return self._select_names(indices) or tuple(
            f"{default_prefix}{i}" for i in range(len(indices))
        )

    def _format_signal_labels(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the labels of the inputs and of the outputs in a plot."""
        input_labels = tuple(map(str, self._get_signal_names(self.inputs, "u")))
        output_labels = tuple(map(str, self._get_signal_names(self.outputs, "y")))
        return input_labels, output_labels

    def _has_causal_partition(self) -> bool:
        """Return whether the outputs are causal. A traced or batched kernel is not checked."""
        kernel = self._representation
        if isinstance(kernel, StateSpace) or is_traced(kernel) or kernel.ndim > 3:
            return True
        return is_causal_partition(np.asarray(kernel), self.lags, self.outputs)

    def _require_causal_partition(self) -> None:
        if not self._has_causal_partition():
            columns = list(self._select_names(self.inputs) or self.inputs)
            raise ValueError(
                f"the columns {columns} cannot be the inputs "
                "of this model, since the others do not follow from them causally; choose others "
                "with model.with_inputs(...)"
            )

    def _get_batch_shape(self) -> tuple[int, ...]:
        if isinstance(self._representation, StateSpace):
            return self._representation.A.shape[:-2]
        return self._representation.shape[:-3]

    def _list_names(self) -> tuple[object, ...]:
        return self.names or ()

    def _get_columns(self) -> dict[str, NumericArray]:
        columns: dict[str, NumericArray] = (
            self.state_space._asdict() if self._has_causal_partition() else {"kernel": self.kernel}
        )
        if self.offset is not None:
            columns["offset"] = self.offset
        return columns

    def _format_rows(self) -> dict[str, str]:
        lines = {
            "inputs": ", ".join(self._format_labels(self.inputs)) or "none",
            "outputs": ", ".join(self._format_labels(self.outputs)),
            "order": f"{self.order} (lag {self.lag})",
            "dt": f"{self.dt:g}",
        }
        is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self))
        if is_finite and self._has_causal_partition():
            lines["poles"] = format_numbers(self.poles(), digits=4)
        if self.offset is not None:
            lines["offset"] = format_numbers(self.offset)
        return lines


def create_kernel_model(
    kernel: Kernel,
    offset: Array | None,
    dt: float,
    lags: tuple[int, ...],
    inputs: tuple[int, ...],
    names: Names | None,
) -> LinearModel:
    """Return a model from fields that are valid already."""
    model = object.__new__(LinearModel)
    vars(model).update(
        _representation=kernel, offset=offset, dt=dt, lags=lags, inputs=inputs, names=names
    )
    return model


def add_delays(
    model: LinearModel, input_delays: tuple[int, ...], output_delays: tuple[int, ...]
) -> LinearModel:
    """Return a concrete model, whose first variables are its inputs, with states for dead times."""
    if not any(input_delays + output_delays):
        return model
    system = delay_state_space(model.state_space, input_delays, output_delays)
    return LinearModel(*system, model.dt, offset=model.offset, names=model.names)


def require_linear_model(model: object, name: str) -> None:
    """Raise unless the argument `name` is one `LinearModel`, and not a batch."""
    if not isinstance(model, LinearModel):
        raise TypeError(
            f"{name} must be a LinearModel, such as fit.model, not {type(model).__name__}"
        )
    if model._get_batch_shape():
        raise ValueError(f"{name} is a batch of models; take one, or map over it with ix.sweep")


def align_model(
    model: LinearModel, names: Names | None, column_count: int, argument_name: str
) -> LinearModel:
    """Return the model with its variables in the order of the data's column `names`."""
    if column_count != model.variables:
        raise ValueError(
            f"{argument_name} has {model.variables} variables, but w has {column_count} columns; "
            "time must run down the rows, with the inputs and the outputs side by side"
        )
    if not (names and model.names) or names == model.names or column_count == 1:
        return model
    match_columns(names, model.names, "w")  # Raises if w lacks one of the model's variables.
    permutation = np.array(match_columns(model.names, names, argument_name))
    offset = None if model.offset is None else model.offset[permutation]
    inputs = tuple(names.index(model.names[i]) for i in model.inputs)
    return create_kernel_model(
        model.kernel[..., permutation], offset, model.dt, model.lags, inputs, names
    )
