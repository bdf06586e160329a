"""`ident`: the paper's identification problem (SYSID)."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from identax._jax.tracing import get_array_namespace, is_traced
from identax.api.entry_point import entry_point
from identax.api.linear.kernel_solvers import (
    DEFAULT_MAX_STEPS,
    run_kernel_search,
    run_lag_search,
    validate_and_pack_records,
)
from identax.api.linear.linear_fit import LinearFit
from identax.api.linear.model import (
    LinearModel,
    align_model,
    create_kernel_model,
    require_linear_model,
)
from identax.api.linear.options import (
    ExactInput,
    align_weighted_records,
    is_scalar,
    read_past,
    read_weights,
)
from identax.common.limits import MAX_SOLVER_STEPS, MAX_STARTS
from identax.common.status import Status, emit_warning
from identax.common.types import TableInput
from identax.common.validation import Column, find_input_columns, validate_integer
from identax.data.arrays import validate_positive
from identax.data.formats import DataFormat
from identax.data.input_prior import compute_input_prior
from identax.data.records import Samples, read_records
from identax.lti.kernel import Lags, compute_balanced_lags, count_directions
from identax.slra.lag_search import LagCandidate
from identax.slra.problem import find_size_error
from identax.slra.search import KernelSearch
from identax.slra.starts import KernelStartGenerator
from identax.slra.subspace import plan_windows

# A step costs the square of this for each sample, and its cube for the solve.
MAX_KERNEL_PARAMETERS = 5000


@entry_point
def ident(
    w: TableInput,
    inputs: int | Sequence[Column] | str,
    lag: int | Sequence[int] | None = None,
    *,
    order: int | None = None,
    exact: ExactInput | None = None,
    weights: TableInput | None = None,
    offset: bool = False,
    past: TableInput | None = None,
    dt: float | None = None,
    start: LinearModel | LinearFit | None = None,
    starts: int | None = None,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> LinearFit:
    """Return the linear model of a given complexity that is closest to the data.

    Args:
        w: One record, with time down its rows: an array, nested lists, a series or a frame.
            Or a list of records, or an array of shape (records, samples, variables). NaN is
            missing. A missing sample of an exact input is constrained by its neighbors.
        inputs: Their columns, or their count, which means the first columns.
        lag: The lag of every output, so that the order is lag × outputs. 0 is a static model.
            Or a list, with a lag for each of the equations.
        order: The number of states, instead of `lag`; the lags are then chosen from the data.
        exact: The noise-free values: "inputs", which gives the output-error fit, or a list of
            columns, or a boolean mask.
        weights: The factors of the squared errors: one for each variable, by position or by
            name, or one for each entry. 0 is missing and infinity is exact. A missing input with
            the weight 0 is unconstrained, as in the paper.
        offset: Whether to fit a constant for each variable too.
        past: The paper's `wini`: 0 for a system at rest, or the `lag` samples before each record.
        dt: The sample time of the model. The default is that of a frame's index, or
            else of `start`, or 1.
        start: A model or a fit to start from, instead of the default starts.
        starts: The maximum number of default starts, of which there are 7, or 14 for data with
            gaps. With `start` there is only one.
        max_steps: The maximum number of trial steps from each start.

    Warns:
        FitWarning: If the status is not `Status.CONVERGED`.

    Example:
        >>> u = np.random.default_rng(0).normal(size=100)
        >>> y = ix.LinearModel(0.8, 1, 1).simulate(u)
        >>> fit = ix.ident(np.column_stack([u, y]), inputs=1, lag=1)
        >>> round(float(fit.model.A[0, 0]), 6)
        0.8
    """
    values, data_format = read_records(w, "w")
    variable_count = values.shape[1]
    input_columns = find_input_columns(inputs, data_format.names, variable_count)
    start = start.model if isinstance(start, LinearFit) else start
    if start is not None:
        require_linear_model(start, "start")
        start = align_model(start, data_format.names, variable_count, "start")
    initial_lags = _read_lags(lag, order, variable_count - len(input_columns), start)
    if not (input_columns or any(initial_lags) or offset):
        raise ValueError("a model with no inputs, no lag and no offset has nothing to fit")
    affine = _validate_offset(offset, past, start)
    start_generator = KernelStartGenerator(max_count=_validate_start_count(starts, start))
    search = KernelSearch(input_columns, affine, start_generator=start_generator)
    max_steps = validate_integer(max_steps, "max_steps", maximum=MAX_SOLVER_STEPS)

    data_weights = read_weights(
        weights, exact, data_format, data_format.names, variable_count, input_columns
    )
    index_dt = input_prior = None
    if any(initial_lags):  # A static model does not depend on the order of the rows.
        values, data_weights, data_format, index_dt = align_weighted_records(
            values, data_weights, data_format
        )
        input_prior = compute_input_prior(values, *data_weights, data_format.lengths, input_columns)
    weight_array = data_weights.combined
    default_dt = index_dt or (start.dt if start else 1.0)
    dt = validate_positive(default_dt if dt is None else dt, "dt")

    shape = _FitShape(data_format.lengths, variable_count, affine, has_past=past is not None)
    if message := shape.find_error(initial_lags):
        if start is None and shape.accepts_transpose(len(input_columns), lag, order):
            message += ". With this shape, time seems to run along the columns: transpose it"
        raise ValueError(message)
    xp = get_array_namespace(values, weight_array)
    observed_values = xp.where(weight_array == 0, np.nan, values)
    _require_observed_columns(observed_values, data_format)

    def read_past_samples(lags: Lags) -> Samples | None:
        return read_past(past, data_format, max(lags), np.zeros(variable_count))

    def fit_lags(lags: Lags) -> LagCandidate:
        past_samples = read_past_samples(lags)
        packed = validate_and_pack_records(values, data_format, lags, weight_array, past_samples)
        packed = packed.attach_prior(input_prior)
        search_start = start or plan_windows(packed.lengths, lags, variable_count)
        solution = run_kernel_search(search, packed.problem, search_start, max_steps)
        return LagCandidate(packed, solution)

    # Samples that are given in `past` would be too few for a longer lag.
    has_free_lags = order is not None and start is None and (past is None or is_scalar(past))
    best = run_lag_search(fit_lags, initial_lags) if has_free_lags else fit_lags(initial_lags)

    solution, names = best.solution, data_format.names or (start.names if start else None)
    fit = LinearFit(
        _status=solution.status,
        model=create_kernel_model(
            solution.model.kernel, solution.model.offset, dt, best.lags, input_columns, names
        ),
        misfit=solution.misfit,
        steps=solution.steps,
        _values=observed_values,
        _trajectory=best.packed.unpack(solution.trajectory),
        _weights=weight_array,
        _input_prior=input_prior,
        _past=read_past_samples(best.lags),
        _data_format=data_format,
    )
    if not is_traced(solution.status) and not fit.converged:
        emit_warning(_format_warning(fit))
    return fit


def _read_lags(
    lag: int | Sequence[int] | None, order: int | None, output_count: int, start: LinearModel | None
) -> Lags:
    """Return the lags in decreasing order. A `start` of the same order keeps its own."""
    if lag is not None and order is not None:
        raise ValueError("give either lag or order, not both: with lag, the order is lag × outputs")
    is_lag_list = lag is not None and np.ndim(lag) > 0
    if order is not None:
        lags = compute_balanced_lags(validate_integer(order, "order"), output_count)
    elif is_lag_list:
        lags = [validate_integer(item, "lag") for item in np.asarray(lag, object)]
        if len(lags) != output_count:
            raise ValueError(f"lag lists {len(lags)} lags, but there are {output_count} outputs")
    elif lag is not None:
        lags = [validate_integer(lag, "lag")] * output_count
    elif start is not None:
        lags = start.lags
    else:
        raise TypeError("give the model's complexity, as lag= or as order=")
    if start is None:
        return tuple(sorted(lags, reverse=True))

    if (len(start.lags), sum(start.lags)) != (output_count, sum(lags)):
        raise ValueError(
            f"start has {len(start.lags)} outputs and {sum(start.lags)} observable states, but the "
            f"fit asks for {output_count} outputs and order {sum(lags)}"
        )
    if is_lag_list and sorted(lags) != sorted(start.lags):
        raise ValueError(f"lag asks for {lags}, but start has the lags {list(start.lags)}")
    return tuple(sorted(start.lags, reverse=True))


def _validate_offset(offset: object, past: TableInput | None, start: LinearModel | None) -> bool:
    if not isinstance(offset, bool | np.bool_):
        raise TypeError(
            f"offset must be True or False, not {offset!r}; subtract a known offset from w"
        )
    if offset and is_scalar(past):
        raise ValueError(
            "past=0 is ambiguous while the offset is unknown; pass the samples before the record"
        )
    if start is not None and start.offset is not None and not offset:
        raise ValueError("start has an offset, so pass offset=True")
    return bool(offset)


def _validate_start_count(starts: int | None, start: LinearModel | None) -> int | None:
    if starts is None:
        return None
    start_count = validate_integer(starts, "starts", 1, MAX_STARTS)
    if start is not None and start_count > 1:
        raise ValueError(
            f"starts={start_count} has no effect with start=, which replaces the default starts; "
            "omit one of them"
        )
    return start_count


@dataclasses.dataclass(frozen=True)
class _FitShape:
    """The sizes of a fit that do not depend on its lags."""

    lengths: tuple[int, ...]
    variable_count: int
    affine: bool
    has_past: bool

    def find_error(self, lags: Lags) -> str:
        """Return the error message if `lags` cannot be fitted, or else an empty string."""
        if message := find_size_error(self.lengths, self.variable_count, lags):
            return message
        row_parameter_counts = count_directions(lags, self.variable_count, self.affine)
        if (count := sum(row_parameter_counts)) > MAX_KERNEL_PARAMETERS:
            return f"the model has {count} parameters, but the limit is {MAX_KERNEL_PARAMETERS}"
        sample_count = sum(self.lengths)
        initial_sample_count = 0 if self.has_past else max(lags) * len(self.lengths)
        min_sample_count = initial_sample_count + row_parameter_counts[0]
        if sample_count < min_sample_count:
            return (
                f"w is too short for lag {max(lags)}: it has {sample_count} samples, and needs at "
                f"least {min_sample_count} to determine the model"
            )
        return ""

    def accepts_transpose(
        self, input_count: int, lag: int | Sequence[int] | None, order: int | None
    ) -> bool:
        """Return whether the same call would pass the size checks with every record transposed."""
        row_count = self.lengths[0]
        output_count = row_count - input_count
        if set(self.lengths) != {row_count} or row_count >= self.variable_count or output_count < 1:
            return False
        if lag is not None and np.ndim(lag):  # It matches the outputs of the untransposed records.
            return False
        transposed = dataclasses.replace(
            self, lengths=(self.variable_count,) * len(self.lengths), variable_count=row_count
        )
        return not transposed.find_error(_read_lags(lag, order, output_count, None))


def _require_observed_columns(values: Samples, data_format: DataFormat) -> None:
    if not is_traced(values) and (is_empty := np.isnan(values).all(axis=0)).any():
        label = data_format.get_label(int(is_empty.argmax()))
        raise ValueError(f"column {label!r} of w has no values, or none with a weight; drop it")


def _format_warning(fit: LinearFit) -> str:
    """Return the message of the fit's status, with the column if a channel is constant."""
    if fit.status != Status.CONSTANT_CHANNEL:
        return str(fit.status)
    ranges = np.nanmax(fit._values, axis=0) - np.nanmin(fit._values, axis=0)
    magnitudes = np.maximum(np.nanmax(np.abs(fit._values), axis=0), np.finfo(float).tiny)
    label = fit._data_format.get_label(int(np.argmin(ranges / magnitudes)))
    return f"{fit.status!s}; it is column {label!r}"
