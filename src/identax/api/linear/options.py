"""Conversion of the arguments `weights`, `exact` and `past` to arrays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from identax._jax.tracing import get_array_namespace, is_traced
from identax.common.types import NumericArray, TableInput
from identax.common.validation import Column, Names, find_columns
from identax.data.arrays import read_real_array
from identax.data.formats import DataFormat
from identax.data.records import Samples, read_alongside, read_records
from identax.data.table import match_columns
from identax.data.time_grid import align_to_time_grid

# "inputs", one or several columns, or a boolean mask by variable or by entry.
ExactInput: TypeAlias = str | Sequence[Column] | TableInput


class Weights(NamedTuple):
    """The arguments `weights` and `exact`. Each field has one row, or one for each sample.

    Attributes:
        combined: The weights from zero (missing) to infinity (exact).
        zero_mask: The zeros of the argument `weights`, which `exact` overrides in `combined`.
            They leave a missing input unconstrained.
    """

    combined: Samples
    zero_mask: Samples


def read_weights(
    weights: TableInput | None,
    exact: ExactInput | None,
    data_format: DataFormat,
    names: Names | None,
    variable_count: int,
    inputs: tuple[int, ...],
) -> Weights:
    """Return the weights, with one row if they are constant in time."""
    # An index is ambiguous once some of a frame's columns have been skipped.
    indexable_count = 0 if data_format.record_formats[0].has_unread_columns else variable_count

    def order_by_column(value: object, name: str, default: float) -> object:
        """Return a dict or a series of values by column as a list, and anything else unchanged."""
        mapping = _convert_to_column_mapping(value, name, names)
        if mapping is None:
            return value
        columns = find_columns(mapping, names, indexable_count, name)
        by_index = dict(zip(columns, mapping.values(), strict=True))
        return [by_index.get(column, default) for column in range(variable_count)]

    ordered_weights = order_by_column(1.0 if weights is None else weights, "weights", 1.0)
    ordered_exact = order_by_column(exact, "exact", False)
    weight_array = _read_variable_values(ordered_weights, "weights", data_format, variable_count)
    _require_nonnegative_weights(weight_array, data_format)

    if _is_mask(ordered_exact):
        mask = _read_variable_values(ordered_exact, "exact", data_format, variable_count)
        if not is_traced(mask) and not np.isin(mask, (0, 1)).all():
            raise ValueError(
                'exact must be "inputs", a list of columns, or a mask of True and False'
            )
        is_exact = mask != 0
    else:
        if exact is None:
            exact_columns = ()
        elif isinstance(exact, str) and exact == "inputs":
            exact_columns = inputs
        else:
            exact_columns = find_columns(ordered_exact, names, indexable_count, "exact")
        is_exact = np.isin(np.arange(variable_count), exact_columns)[None, :]

    combined = get_array_namespace(weight_array, is_exact).where(is_exact, np.inf, weight_array)
    may_vary_in_time = is_traced(combined) or (combined != combined[0]).any()
    return Weights(combined if may_vary_in_time else combined[:1], weight_array == 0)


def align_weighted_records(
    values: Samples, weights: Weights, data_format: DataFormat
) -> tuple[Samples, Weights, DataFormat, float | None]:
    """Return the result of `align_to_time_grid` for the records `w` and both fields of weights."""
    zero_mask = weights.zero_mask
    if len(zero_mask) > 1:
        zero_mask = align_to_time_grid(values, zero_mask.astype(float), data_format, "w")[1] != 0
    values, combined, data_format, dt = align_to_time_grid(
        values, weights.combined, data_format, "w"
    )
    return values, Weights(combined, zero_mask), data_format, dt


def is_scalar(value: object) -> bool:
    """Return whether `value` is a Python scalar or an array without axes."""
    return np.isscalar(value) or getattr(value, "shape", None) == ()


def read_past(
    past: TableInput | None, data_format: DataFormat, lag: int, equilibrium: NumericArray
) -> Samples | None:
    """Return the `lag` samples before each record, concatenated. `past=0` means `equilibrium`."""
    if past is None:
        return None
    record_count, variable_count = len(data_format.lengths), len(equilibrium)
    message = (
        f"past must be 0, for a system at rest, or the {lag} samples of {variable_count} variables "
        "that come before the records: one set for all of them, or one for each"
    )
    if is_scalar(past):
        if is_traced(past) or past != 0:
            raise ValueError(message)
        return get_array_namespace(equilibrium).tile(equilibrium, (record_count * lag, 1))

    values, past_format = read_records(past, "past", only=data_format.names)
    valid_lengths = [(lag,), (lag,) * record_count]
    if values.shape[1] != variable_count or past_format.lengths not in valid_lengths:
        raise ValueError(message)
    if past_format.names and data_format.names and variable_count > 1:
        values = values[:, match_columns(past_format.names, data_format.names, "past")]
    if not is_traced(values) and np.isinf(values).any():
        raise ValueError("past holds an infinity; mark a missing value with NaN")
    repeat_count = record_count // len(past_format.lengths)
    return get_array_namespace(values).tile(values, (repeat_count, 1))


def _convert_to_column_mapping(
    value: object, name: str, names: Names | None
) -> dict[Column, object] | None:
    """Return a mapping, or a series that is indexed by column names, as a dict; or else None."""
    if isinstance(value, Mapping):
        return dict(value)
    is_vector = getattr(value, "ndim", 0) == 1
    labels = list(getattr(value, "index", ())) if is_vector else []
    if not (labels and names):
        return None
    has_column_name = any(isinstance(label, str) and label in names for label in labels)
    if isinstance(value, Iterable) and (has_column_name or set(labels) <= set(names)):
        if len(set(labels)) < len(labels):
            raise ValueError(f"the index of {name} names a column twice: {labels!r}")
        return dict(zip(labels, value, strict=True))
    return None


def _read_variable_values(
    value: object, name: str, data_format: DataFormat, variable_count: int
) -> Samples:
    """Return one row for a scalar or a value per variable, and otherwise a row for each sample."""
    if isinstance(value, list | tuple):
        is_vector = all(is_scalar(item) for item in value)
    else:
        is_vector = len(getattr(value, "shape", ())) < 2
    if is_vector:
        row = read_real_array(value, name)
        if row.shape in [(), (variable_count,)]:
            return get_array_namespace(row).broadcast_to(row, (1, variable_count))
    return read_alongside(value, name, data_format, variable_count)


def _require_nonnegative_weights(weights: Samples, data_format: DataFormat) -> None:
    if is_traced(weights) or (weights >= 0).all():
        return
    sample, column = np.argwhere(~(weights >= 0))[0]
    if len(weights) > 1:
        location = data_format.format_location(sample, column)
    else:
        location = f"column {data_format.get_label(column)!r}"
    raise ValueError(
        f"weights must not be negative or NaN, but holds {weights[sample, column]} for {location}"
    )


def _is_mask(exact: object) -> bool:
    """Distinguish booleans, or tables of them, from the names or the indices of columns."""
    items = exact if isinstance(exact, list | tuple) else [exact]
    return any(
        isinstance(item, bool | list)
        or str(getattr(item, "dtype", "")).lower().startswith("bool")
        or len(getattr(item, "shape", ())) > 1
        for item in items
    )
