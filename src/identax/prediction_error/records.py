"""Standardized records, and their alignment for given dead times."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from identax.common.buckets import round_up_to_bucket
from identax.common.types import NumericArray
from identax.data.records import compute_sample_indices
from identax.lti.kalman import SamplePattern
from identax.prediction_error.structure import Start, Structure

# Each of several records starts at a multiple of this many rows, so that sums over a record are
# sums over blocks.
BLOCK_LENGTH = 16


class Records(NamedTuple):
    """Concatenated records without NaN.

    Attributes:
        inputs: The inputs, with missing ones imputed.
        input_variances: The variance of each input's error, which is zero unless it was imputed.
        outputs: The outputs. Those that are not observed have no effect.
        regressor_outputs: The outputs that drive a predictor, with estimates in the gaps.
        is_observed: Which outputs were measured, and are not outliers.
        lengths: The length of each record.
    """

    inputs: Float[np.ndarray, "samples inputs"]
    input_variances: Float[np.ndarray, "samples inputs"]
    outputs: Float[np.ndarray, "samples outputs"]
    regressor_outputs: Float[np.ndarray, "samples outputs"]
    is_observed: Bool[np.ndarray, "samples outputs"]
    lengths: Int[np.ndarray, " records"]

    @property
    def first_rows(self) -> Int[np.ndarray, " records"]:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def decaying_radius(self) -> float:
        """The magnitude of a pole whose time constant is the longest record."""
        return float(np.exp(-1 / self.lengths.max()))

    def compute_input_levels(self, start: Start) -> Float[np.ndarray, "records inputs"]:
        """Return the inputs before each record."""
        quantiles = {Start.LOWEST: [0], Start.MIDDLE: [0.1, 0.9], Start.HIGHEST: [1]}.get(start)
        if quantiles is None:
            return self.inputs[self.first_rows]
        levels = np.quantile(self.inputs, quantiles, axis=0).mean(axis=0)
        return np.tile(levels, (len(self.lengths), 1))

    def compute_reference(self, start: Start) -> Float[np.ndarray, " variables"]:
        """Return the inputs and the outputs from which `AlignedRecords` holds the deviations."""
        return np.concatenate([self.compute_input_levels(start)[0], self.regressor_outputs[0]])


class AlignedRecords(NamedTuple):
    """Padded records, with each output in the row of the inputs that it responds to.

    All signals are deviations from those at the start of the first record. That start is then the
    zero state, which keeps a fit well conditioned as a pole approaches 1.

    Attributes:
        regressors: The inputs, a constant 1, and for a model with a gain the outputs.
        outputs: The outputs to predict.
        steady_regressors: The regressors before each record, or zeros if its state is free.
        times: The time from the end of the record, in lengths of the longest record.
        pattern: The gaps and the starts of the records.
    """

    regressors: Float[NumericArray, "rows regressors"]
    outputs: Float[NumericArray, "rows outputs"]
    steady_regressors: Float[NumericArray, "records regressors"]
    times: Float[NumericArray, " rows"]
    pattern: SamplePattern


class Alignment(NamedTuple):
    """Aligned records, and the row in them of each original output, or −1 if it has none."""

    records: AlignedRecords
    rows: Int[np.ndarray, "samples outputs"]

    def restore_rows(self, series: Float[NumericArray, "rows outputs"]) -> np.ndarray:
        """Return a series of the outputs at the original rows, with NaN where it has no value."""
        return np.where(
            self.rows >= 0, np.take_along_axis(np.asarray(series), self.rows, 0), np.nan
        )


def align_records(records: Records, structure: Structure) -> Alignment:
    """Shift the columns by their dead times, and pad the records to a common size."""
    lengths, input_count = records.lengths, structure.input_count
    input_delays, output_delays = np.split(np.array(structure.delays), [input_count])
    is_past_unknown = structure.start is Start.UNKNOWN_INPUTS
    first_time = max(structure.input_delays, default=0) if is_past_unknown else -output_delays.max()

    block_length = BLOCK_LENGTH if len(lengths) > 1 else 1
    row_counts = -(-(lengths + output_delays.max()) // block_length) * block_length
    row_counts[-1] += (
        -(-round_up_to_bucket(int(row_counts.sum())) // block_length) * block_length
        - row_counts.sum()
    )
    record_indices = np.repeat(np.arange(len(lengths)), row_counts)
    times = compute_sample_indices(tuple(row_counts)) + first_time
    row_lengths, first_rows = (
        lengths[record_indices, None],
        records.first_rows[record_indices, None],
    )

    def shift_columns(
        values: np.ndarray, shifts: np.ndarray, outside: np.ndarray | float
    ) -> np.ndarray:
        samples = times[:, None] + shifts
        shifted = np.take_along_axis(values, first_rows + np.clip(samples, 0, row_lengths - 1), 0)
        return np.where((samples >= 0) & (samples < row_lengths), shifted, outside)

    input_reference, output_reference = np.split(
        records.compute_reference(structure.start), [input_count]
    )
    levels = records.compute_input_levels(structure.start) - input_reference
    inputs = shift_columns(records.inputs - input_reference, -input_delays, levels[record_indices])
    regressors, steady_regressors = (
        [inputs, np.ones((len(times), 1))],
        [levels, np.zeros((len(lengths), 1))],
    )
    if structure.has_gain:
        past_outputs = records.regressor_outputs - output_reference
        regressors.append(shift_columns(past_outputs, output_delays, 0.0))
        steady_regressors.append(past_outputs[records.first_rows])
    aligned = AlignedRecords(
        regressors=np.hstack(regressors),
        outputs=shift_columns(records.outputs - output_reference, output_delays, 0.0),
        steady_regressors=np.hstack(steady_regressors) * structure.start.is_steady,
        times=(times - row_lengths[:, 0]) / lengths.max(),
        pattern=SamplePattern(
            is_observed=shift_columns(records.is_observed, output_delays, False),
            input_variances=shift_columns(records.input_variances, -input_delays, 0.0),
            is_start=times == first_time,
            record_indices=record_indices,
        ),
    )
    offsets = compute_sample_indices(tuple(lengths))[:, None] - output_delays - first_time
    rows = np.repeat(np.cumsum(row_counts) - row_counts, lengths)[:, None] + offsets
    return Alignment(aligned, np.where(offsets >= 0, rows, -1))
