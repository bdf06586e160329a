"""Validation of the arguments of `fit_state_space`."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float

from identax.common.validation import require_known, validate_bool, validate_integer
from identax.data.signals import Signals
from identax.model_selection.options import Constraints, InitialStateChoice, NoiseChoice
from identax.model_selection.outliers import OutlierDetector
from identax.prediction_error.structure import MAX_DELAY, Delays, Start, Structure
from identax.slra.problem import MAX_ORDER, MAX_VARIABLES
from identax.slra.weighted_data import CONSTANT_CHANNEL_TOLERANCE

# A fit is refused if its parameters number more than this fraction of the measured outputs.
MAX_PARAMETER_FRACTION = 0.99


class StandardizedSignals(NamedTuple):
    """The signals as `mean + scale * values`, with the values that appear invalid."""

    values: Float[np.ndarray, "samples variables"]
    mean: Float[np.ndarray, " variables"]
    scale: Float[np.ndarray, " variables"]
    sentinels: Bool[np.ndarray, "samples variables"]
    spikes: Bool[np.ndarray, "samples variables"]


def read_constraints(
    signals: Signals,
    order: int | None,
    delay: int | Sequence[int] | str | None,
    noise: NoiseChoice,
    feedthrough: bool | str,
    initial_state: InitialStateChoice,
    outliers: str,
    stable: bool,
) -> Constraints:
    require_known([noise], get_args(NoiseChoice), "noise", "noise models")
    require_known([initial_state], get_args(InitialStateChoice), "initial_state", "choices")
    require_known([outliers], ("auto", "keep"), "outliers", "choices")
    is_automatic = isinstance(feedthrough, str) and feedthrough == "auto"
    has_feedthrough = (
        None if is_automatic else validate_bool(feedthrough, 'feedthrough, unless it is "auto",')
    )
    has_inputs = signals.input_count > 0
    if not has_inputs and (delay is not None or has_feedthrough):
        raise ValueError(
            f"{'feedthrough' if delay is None else 'delay'} needs inputs, but u is None"
        )
    constraints = Constraints(
        order=None if order is None else validate_integer(order, "order"),
        delays=_read_delays(
            0 if delay is None and (order is not None or not has_inputs) else delay, signals
        ),
        noise=noise,
        feedthrough=has_feedthrough,
        initial_state=initial_state,
        stable=validate_bool(stable, "stable"),
        removes_outliers=outliers == "auto",
        has_inputs=has_inputs,
    )
    _validate_problem_size(signals, constraints)
    return constraints


def standardize_signals(
    signals: Signals, removes_outliers: bool, max_magnitude: float = 1e8
) -> StandardizedSignals:
    """Scale the signals so that their valid values have zero mean and unit variance."""
    values, detector = np.asarray(signals.values), OutlierDetector()
    sentinels, spikes = np.zeros((2, *values.shape), bool)
    if removes_outliers:
        # Differences of the largest floats must not overflow.
        inputs, outputs = np.hsplit(values / 8, [signals.input_count])
        sentinels = np.hstack(
            [detector.find_input_sentinels(inputs), detector.find_output_sentinels(outputs)]
        )
        outputs = np.where(sentinels[:, signals.input_count :], np.nan, outputs)
        spikes[:, signals.input_count :] = detector.find_spikes(outputs, outputs)
    valid = np.where(sentinels | spikes, np.nan, values)
    value_range = np.nanmax(valid, axis=0) - np.nanmin(valid, axis=0)
    is_constant = value_range <= CONSTANT_CHANNEL_TOLERANCE * np.nanmax(np.abs(valid), axis=0)
    if is_constant.any():
        if (sentinels | spikes)[:, is_constant].any():  # Without noise, they are the response.
            return standardize_signals(signals, removes_outliers=False)
        raise ValueError(
            f"{signals.get_label(is_constant.argmax())} is constant, so the data do not determine "
            "its part in the model; drop it, or include the samples from before it was changed"
        )
    # Dividing by the range first prevents overflow and underflow in the variance.
    mean, scale = np.nanmean(valid, axis=0), value_range * np.nanstd(valid / value_range, axis=0)
    deviations = np.clip(values - mean, -max_magnitude * scale, max_magnitude * scale)
    return StandardizedSignals(deviations / scale, mean, scale, sentinels, spikes)


def _read_delays(delay: int | Sequence[int] | str | None, signals: Signals) -> Delays | None:
    """Return the dead time of each input and zero for each output, or None to select them."""
    if delay is None or (isinstance(delay, str) and delay == "auto"):
        return None
    entries = list(np.asarray(delay, object)) if np.ndim(delay) else [delay] * signals.input_count
    input_delays = tuple(validate_integer(x, 'delay, unless it is "auto",') for x in entries)
    if len(input_delays) != signals.input_count:
        raise ValueError(
            f"delay lists {len(input_delays)} dead times, but u has {signals.input_count} columns"
        )
    min_length = min(signals.format.lengths)
    if any(input_delays) and max(input_delays) > min(MAX_DELAY, min_length - 2):
        raise ValueError(
            f"delay is {max(input_delays)} samples, but the limit is {MAX_DELAY}, and the shortest "
            f"record has {min_length}"
        )
    output_count = signals.values.shape[1] - signals.input_count
    return input_delays + (0,) * output_count


def _validate_problem_size(signals: Signals, constraints: Constraints) -> None:
    """Raise if the model exceeds the size limits, or has too many parameters for the records."""
    lengths, input_count = signals.format.lengths, signals.input_count
    outputs = np.asarray(signals.values)[:, input_count:]
    order, output_count = 1 if constraints.order is None else constraints.order, outputs.shape[1]

    def count_parameters(input_count: int, output_count: int) -> int:
        delays, feedthrough = (0,) * (input_count + output_count), (True,) * input_count
        structure = Structure(
            delays, feedthrough, Start.FREE, has_gain=constraints.noise == "innovations"
        )
        return structure.count_parameters(order, len(lengths))

    row_count, hint = lengths[0], ""
    transposed_inputs = row_count if input_count else 0
    if (
        set(lengths) == {row_count}
        and row_count < output_count
        and input_count in (0, output_count)
        and transposed_inputs + row_count <= MAX_VARIABLES
        and order <= MAX_ORDER
        and count_parameters(transposed_inputs, row_count) <= MAX_PARAMETER_FRACTION * outputs.size
    ):
        hint = "; time must run down the rows"
    if input_count + output_count > MAX_VARIABLES or order > MAX_ORDER:
        raise ValueError(
            f"the model would have {input_count + output_count} variables and order {order}, but "
            f"the limits are {MAX_VARIABLES} and {MAX_ORDER}{hint}"
        )
    parameter_count = count_parameters(input_count, output_count)
    if parameter_count > MAX_PARAMETER_FRACTION * np.sum(~np.isnan(outputs)):
        raise ValueError(
            f"u and y are too short, or have too many gaps, for order {order}: it has "
            f"{parameter_count} parameters, and there are {sum(lengths)} samples, {min(lengths)} "
            f"of them in the shortest record{hint}"
        )
