"""The distance from data to a given model, and the model's closest trajectory."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from identax._jax.tracing import is_traced
from identax.api.entry_point import entry_point
from identax.api.linear.kernel_solvers import run_smoother, validate_and_pack_records
from identax.api.linear.model import LinearModel, align_model, require_linear_model
from identax.api.linear.options import ExactInput, align_weighted_records, read_past, read_weights
from identax.common.status import Status, emit_warning
from identax.common.types import TableInput
from identax.data.formats import DataFormat
from identax.data.input_prior import compute_input_prior
from identax.data.records import Samples, read_records
from identax.data.time_grid import check_sample_time
from identax.slra.problem import PackedRecords
from identax.slra.smoothing import SmoothingResult


class _SmoothingArguments(NamedTuple):
    """The model with its variables in the order of the data, and the validated records."""

    model: LinearModel
    packed: PackedRecords
    data_format: DataFormat


@entry_point
def misfit(
    model: LinearModel,
    w: TableInput,
    *,
    exact: ExactInput | None = None,
    weights: TableInput | None = None,
    past: TableInput | None = None,
) -> Float[Array, ""]:
    """Return the misfit (M): the weighted 2-norm from the data to the model's closest trajectory.

    `w`, `exact`, `weights` and `past` are as in `ident`. If no trajectory passes through the
    exact values, the misfit is infinite. With missing samples of an exact input it includes a
    penalty for their distance from their neighbors, as `LinearFit.misfit` does.

    Example:
        >>> constant = ix.LinearModel.from_kernel([[[1.0]], [[-1.0]]])
        >>> round(float(ix.misfit(constant, [1, 3, 1, 3])), 6)
        2.0
    """
    model, packed, _ = _read_arguments(model, w, exact, weights, past)
    if not is_traced(packed.problem.values):
        is_empty = np.isnan(packed.problem.values[packed.sample_slots]).all(axis=0)
        if (column_count := np.sum(~is_empty)) <= len(model.inputs):
            raise ValueError(
                f"w has values in only {column_count} columns, which any model would fit"
            )
    result = run_smoother(model, packed.problem, find_undetermined=False)
    if message := _format_warning(result):
        emit_warning(message)
    return result.misfit


@entry_point
def smooth(
    model: LinearModel,
    w: TableInput,
    *,
    exact: ExactInput | None = None,
    weights: TableInput | None = None,
    past: TableInput | None = None,
) -> Any:
    """Return the model's closest trajectory to the data, in their format, with gaps imputed.

    `w`, `exact`, `weights` and `past` are as in `ident`. Missing values that the data do not
    determine, or whose standard error exceeds the standard deviation of their channel, are imputed
    too, with a warning. If no trajectory passes through the exact values, the result is NaN.

    Example:
        >>> line = ix.LinearModel.from_kernel([[[1.0]], [[-2.0]], [[1.0]]])
        >>> ix.smooth(line, [1, None, 3, 4, None]).round(6).tolist()
        [1.0, 2.0, 3.0, 4.0, 5.0]
    """
    model, packed, data_format = _read_arguments(model, w, exact, weights, past)
    is_concrete = not is_traced(model, packed.problem)
    result = run_smoother(model, packed.problem, find_undetermined=is_concrete)
    if message := _format_warning(result):
        emit_warning(message)
    elif not is_traced(result) and (mask := packed.unpack(result.undetermined_mask)).any():
        emit_warning(
            f"the data do not determine {mask.sum()} of the missing values, the first at "
            f"{data_format.format_location(*np.argwhere(mask)[0])}; other values would fit as well"
        )
    return data_format.restore(packed.unpack(result.trajectory))


def compute_closest_trajectory(
    model: LinearModel, w: Samples, data_format: DataFormat, weights: Samples
) -> tuple[Samples, str]:
    """Return the result of `smooth` for an array of samples, and a warning or an empty string."""
    packed = validate_and_pack_records(w, data_format, model.lags, weights)
    result = run_smoother(model, packed.problem, find_undetermined=False)
    return packed.unpack(result.trajectory), _format_warning(result)


def _read_arguments(
    model: LinearModel,
    w: TableInput,
    exact: ExactInput | None,
    weights: TableInput | None,
    past: TableInput | None,
) -> _SmoothingArguments:
    require_linear_model(model, "model")
    values, data_format = read_records(w, "w", only=model.names)
    model = align_model(model, data_format.names, values.shape[1], "model")
    equilibrium = np.zeros(model.variables) if model.offset is None else model.offset
    past_samples = read_past(past, data_format, model.lag, equilibrium)
    names = data_format.names or model.names
    data_weights = read_weights(weights, exact, data_format, names, model.variables, model.inputs)
    input_prior = None
    if model.lag:
        values, data_weights, data_format, index_dt = align_weighted_records(
            values, data_weights, data_format
        )
        check_sample_time(index_dt, model.dt)
        input_prior = compute_input_prior(values, *data_weights, data_format.lengths, model.inputs)
    packed = validate_and_pack_records(
        values, data_format, model.lags, data_weights.combined, past_samples
    )
    return _SmoothingArguments(model, packed.attach_prior(input_prior), data_format)


def _format_warning(result: SmoothingResult) -> str:
    if is_traced(result):
        return ""
    if not result.is_accurate:
        return (
            "the model's kernel is too ill-conditioned for float64 on a record this long, so the "
            "result is NaN; use a longer sample time or a lower order"
        )
    return str(Status.INFEASIBLE) if np.isinf(result.misfit) else ""
