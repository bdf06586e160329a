"""First estimates of the dead times, from an ARX model with many input lags."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float, Int

from identax.data.records import compute_sample_indices
from identax.prediction_error.records import Records
from identax.prediction_error.structure import MAX_DELAY, Delays

TapCounts = Int[np.ndarray, " inputs"]


@dataclasses.dataclass(frozen=True)
class ArxOptions:
    """Settings of the high-order ARX regression that detects dead times.

    Attributes:
        max_output_lag: The most past outputs among the regressors.
        min_input_taps: With fewer delayed copies of each input, nothing is detected.
        min_windows_per_regressor: Limits the regressors for short records.
        max_windows: Longer records are subsampled to this many windows.
        max_regressors: Limits the regressors for long records.
        regressor_penalty: A regressor is significant if it explains this multiple of what noise
            would.
        min_innovation_fraction: An input gets a dead time only if its own past leaves this
            fraction of its variance unexplained. A few sinusoids leave none, and for them a delay
            is indistinguishable from a phase shift.
        min_output_delay: A shorter dead time of an output is modeled by a higher order.
        max_scan_rows, scan_pole_count: The samples and the poles of the scan of first-order lags.
        min_scan_log_ratio: The decrease of the log variance for which that scan is preferred.
        ridge: Added to the variance of each standardized regressor.
    """

    max_output_lag: int = 8
    min_input_taps: int = 4
    min_windows_per_regressor: int = 4
    max_windows: int = 3000
    max_regressors: int = 400
    regressor_penalty: float = 4.0
    min_innovation_fraction: float = 1e-4
    min_output_delay: int = 4
    max_scan_rows: int = 700
    scan_pole_count: int = 10
    min_scan_log_ratio: float = 0.1
    ridge: float = 1e-10


class ArxRegression:
    """The regression of the outputs on windows of the inputs and the past outputs.

    Attributes:
        values: Concatenated, standardized records without gaps, with the inputs first.
        output_lag: The number of past outputs in a window.
        input_taps: The number of delayed copies of each input in a window.
        max_input_taps: The number for one input that has no effect within `input_taps`.
        window_ends: The row of the newest sample of each window.
    """

    def __init__(self, records: Records, options: ArxOptions) -> None:
        values = np.hstack([records.inputs, records.regressor_outputs])
        lengths, input_count = tuple(records.lengths), records.inputs.shape[1]
        self.values, self.lengths, self.options = values, lengths, options
        self.input_count, self.output_count = input_count, values.shape[1] - input_count
        regressor_count = min(
            len(values) // (options.min_windows_per_regressor + 1), options.max_regressors
        )
        # A window spans at most a third of a record, and a third of its entries may be outputs.
        max_span = max(lengths) // 3
        self.output_lag = min(
            options.max_output_lag, regressor_count // (3 * self.output_count), max_span
        )
        input_regressor_count = regressor_count - self.output_lag * self.output_count
        self.max_input_taps = min(MAX_DELAY + options.max_output_lag, max_span)
        self.input_taps = min(self.max_input_taps, input_regressor_count // input_count)
        window_ends = np.flatnonzero(compute_sample_indices(lengths) >= self.output_lag)
        stride = -(-len(window_ends) // options.max_windows)
        self.window_ends = window_ends[::stride]

    def estimate_delays(self, min_lags: Sequence[int]) -> Delays:
        """Return, for each input and output, one less than its first significant lag.

        Lags below `min_lags` are ignored: under feedback, lag 0 shows the controller.
        """
        if self.input_taps < self.options.min_input_taps:
            return (0,) * (self.input_count + self.output_count)
        tap_counts = np.full(self.input_count, self.input_taps)
        gram = self._compute_gram(self._build_windows(tap_counts))
        first_lags = np.full((self.input_count, 1 + self.output_count), np.inf)
        for column in filter(self._has_innovation, range(self.input_count)):
            first_lags[column] = self._find_first_lags(gram, tap_counts, column, min_lags[column])
            if np.isinf(first_lags[column, 0]) and self.input_taps < self.max_input_taps:
                extended_counts = tap_counts.copy()
                extended_counts[column] = self.max_input_taps
                extended_gram = self._compute_gram(self._build_windows(extended_counts))
                first_lags[column] = self._find_first_lags(
                    extended_gram, extended_counts, column, min_lags[column]
                )

        dead_times = np.maximum(first_lags - 1, 0)
        input_delays = np.nan_to_num(dead_times[:, 0], posinf=0).astype(int)
        for column in filter(self._has_innovation, np.flatnonzero(dead_times[:, 0] > 1).tolist()):
            max_delay = int(min(dead_times[column, 0], self.max_input_taps, MAX_DELAY))
            delay = self._scan_lag_models(input_delays, column, max_delay)
            if delay != input_delays[column]:
                input_delays[column], dead_times[column] = delay, np.inf
        excess_delays = np.min(dead_times[:, 1:] - input_delays[:, None], axis=0)
        output_delays = np.nan_to_num(excess_delays, posinf=0)
        # Output delays are relative, so at least one output must have none.
        is_delayed = output_delays >= self.options.min_output_delay
        output_delays = np.where(is_delayed & ~is_delayed.all(), output_delays, 0)
        return tuple(np.minimum(np.r_[input_delays, output_delays], MAX_DELAY).astype(int).tolist())

    def scan_input_delays(self) -> Delays:
        """Return each input's dead time in a first-order lag, whatever the regression shows."""
        delays, max_delay = np.zeros(self.input_count, int), min(self.max_input_taps, MAX_DELAY)
        for column in range(self.input_count):
            delays[column] = self._scan_lag_models(delays, column, max_delay)
        return tuple(delays.tolist())

    def _scan_lag_models(self, delays: np.ndarray, column: int, max_delay: int) -> int:
        """Return the dead time of the first-order lag that simulates the outputs best.

        After a single step, the past outputs predict a slow response almost without the input, so
        that the regression finds it late or never. The entry of `delays` is returned unless another
        is clearly better.
        """
        options, sample_indices = self.options, compute_sample_indices(self.lengths)
        rows = np.arange(len(self.values))[:: 1 + len(self.values) // options.max_scan_rows]
        inputs = self.values[:, : self.input_count]
        changes = inputs - inputs[np.arange(len(inputs)) - sample_indices]
        poles = np.exp(-1 / np.geomspace(1, max(self.lengths) / 2, options.scan_pole_count))
        poles = np.append(poles, 1)
        responses = np.array(
            [scipy.signal.lfilter([0, 1], [1, -a], changes, axis=0) for a in poles]
        )
        _, first_rows, records = np.unique(
            rows - sample_indices[rows], return_index=True, return_inverse=True
        )

        def delay_rows(delay: np.ndarray) -> np.ndarray:
            return rows[:, None] - np.minimum(delay, sample_indices[rows, None])

        def center_records(series: np.ndarray) -> np.ndarray:
            means = np.add.reduceat(series, first_rows) / np.bincount(records)[:, None]
            return series - means[records]

        others = np.delete(responses[1::2, delay_rows(delays), np.arange(len(delays))], column, 2)
        trend = sample_indices[rows, None] / 1.0
        basis = np.linalg.qr(center_records(np.hstack([trend, *others])))[0]
        outputs = center_records(self.values[rows, self.input_count :])
        outputs -= basis @ (basis.T @ outputs)
        delayed_rows, costs = delay_rows(np.arange(max_delay + 1)), []
        for response in responses[..., column]:
            delayed = center_records(response[delayed_rows])
            totals = np.sum(delayed**2, axis=0)
            squares = (1 + options.ridge) * totals - np.sum((basis.T @ delayed) ** 2, axis=0)
            explained = (outputs.T @ delayed) ** 2 / (squares + options.ridge)
            unexplained = np.sum(outputs**2, axis=0)[:, None] - explained
            costs.append(np.log(np.maximum(unexplained, options.ridge)).sum(axis=0))
        costs = np.min(costs, axis=0)
        is_better = costs.min() < costs[min(delays[column], max_delay)] - options.min_scan_log_ratio
        return int(costs.argmin() if is_better else delays[column])

    def _build_windows(self, tap_counts: TapCounts) -> Float[np.ndarray, "windows window_size"]:
        """Return centered windows: each input and then the outputs, with the oldest sample first.

        Before the start of a record, an input keeps its first value.
        """
        ends = self.window_ends[:, None]
        available_lags = compute_sample_indices(self.lengths)[ends]
        input_windows = [
            self.values[ends - np.minimum(np.arange(tap_count)[::-1], available_lags), column]
            for column, tap_count in enumerate(tap_counts)
        ]
        output_rows = ends - np.arange(self.output_lag + 1)[::-1]
        output_windows = self.values[output_rows, self.input_count :].reshape(len(ends), -1)
        windows = np.hstack([*input_windows, output_windows])
        return windows - windows.mean(axis=0)

    def _compute_gram(self, windows: np.ndarray) -> np.ndarray:
        return windows.T @ windows + self.options.ridge * len(windows) * np.eye(windows.shape[1])

    def _find_first_lags(
        self, gram: np.ndarray, tap_counts: TapCounts, column: int, min_lag: int
    ) -> np.ndarray:
        """Return an input's first significant lag for all outputs jointly, and then for each.

        The lag is infinite where the input has no significant effect.
        """
        tap_count, output_count = tap_counts[column], self.output_count
        # With this input's taps as the last regressors, each one's column of the Cholesky factor
        # holds what it explains beyond the older taps.
        tap_indices = np.arange(tap_count) + tap_counts[:column].sum()
        other_indices = np.delete(np.arange(len(gram) - output_count), tap_indices)
        permutation = np.r_[other_indices, tap_indices, -output_count:0]
        output_rows = np.linalg.cholesky(gram[np.ix_(permutation, permutation)])[-output_count:]
        explained = output_rows[:, -output_count - tap_count : -output_count]
        unexplained = output_rows[:, -output_count:]
        joint_ratios = np.mean(np.linalg.solve(unexplained, explained) ** 2, axis=0)
        output_ratios = explained**2 / np.sum(unexplained**2, axis=1, keepdims=True)
        degrees_of_freedom = len(self.window_ends) - len(gram)
        f_statistics = degrees_of_freedom * np.vstack([joint_ratios, output_ratios])[:, ::-1]
        f_statistics[:, :min_lag] = 0

        # Entry k is the decrease of the penalized cost if lags 0 to k are dropped.
        penalty = self.options.regressor_penalty
        cost_decreases = np.cumsum(penalty - f_statistics, axis=1)
        first_lags = np.argmax(np.pad(cost_decreases, ((0, 0), (1, 0))), axis=1)
        # Among many lags, a marginally significant one is probably a false positive.
        is_significant = cost_decreases.max(axis=1) - cost_decreases[:, -1] > penalty
        return np.where(is_significant, first_lags, np.inf)

    def _has_innovation(self, column: int) -> bool:
        """Return whether an input is unpredictable from its past, or constant, in full windows."""
        is_full = compute_sample_indices(self.lengths)[self.window_ends] >= self.input_taps
        rows = self.window_ends[is_full, None] - np.arange(self.input_taps)[::-1]
        windows = np.diff(self.values[rows, column], axis=1)
        gram = self._compute_gram(windows - windows.mean(axis=0))
        innovation_variance = np.linalg.cholesky(gram)[-1, -1] ** 2
        return innovation_variance > self.options.min_innovation_fraction * gram[-1, -1]
