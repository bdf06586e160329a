"""A high-order vector ARX model: a regression of the outputs on the past inputs and outputs.

It is consistent under feedback and for any noise, and so serves to start the fits, to test for
feedback, and to show how well the outputs can be predicted.
"""

import dataclasses
import functools
import math

import numpy as np
import scipy
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from identax.data.records import compute_sample_indices
from identax.lti.modal import Mode, decompose_system


@dataclasses.dataclass(frozen=True)
class VarxOptions:
    """Settings of the regression.

    Attributes:
        lags_per_root_sample: The most lags, relative to the square root of the number of samples.
        max_regressors: Limits the lags for many signals.
        min_rows_per_regressor: Limits the lags for short records.
        max_rows: Longer records are subsampled to this many rows.
        max_gap_fraction: With more missing outputs, the prediction error is not estimated.
        min_horizon: The fewest samples of the free responses from which modes are computed.
        ridge: Added to the variance of each standardized regressor.
        max_feedback_lag: The most past innovations with which an input may be predicted.
        feedback_ridge: A regressor of a lower variance is rounding error, and predicts no input.
        feedback_p_value: The significance level of the test for feedback.
    """

    lags_per_root_sample: float = 0.8
    max_regressors: int = 300
    min_rows_per_regressor: float = 1.25
    max_rows: int = 30_000
    max_gap_fraction: float = 0.03
    min_horizon: int = 10
    ridge: float = 1e-11
    max_feedback_lag: int = 3
    feedback_ridge: float = 1e-8
    feedback_p_value: float = 1e-7


class VarxModel:
    """The regression, at the number of lags that minimizes the final prediction error.

    Attributes:
        values: Concatenated records without gaps, with the inputs first.
        rows: The rows that were predicted.
        coefficients: Those of the signals at the lags 0, 1, and so on.
        log_prediction_error: The mean log variance of the outputs' errors, expected on new data.
            It is infinite with many gaps, whose estimates contain the outputs that follow them.
    """

    def __init__(
        self,
        values: Float[np.ndarray, "samples variables"],
        is_observed: Bool[np.ndarray, "samples outputs"],
        max_shift: int,
        lengths: tuple[int, ...],
        has_feedthrough: Bool[np.ndarray, " inputs"],
        options: VarxOptions,
    ) -> None:
        self.values, self.options = values - values.mean(axis=0), options
        self.input_count, variable_count = len(has_feedthrough), values.shape[1]
        input_count, output_count = self.input_count, variable_count - self.input_count
        self._sample_indices = compute_sample_indices(lengths)
        is_usable = np.any(is_observed, axis=1) & (self._sample_indices >= max_shift)
        max_lag = min(
            options.lags_per_root_sample * math.sqrt(len(values)),
            options.max_regressors / variable_count,
            (is_usable.sum() / options.min_rows_per_regressor - input_count) / (variable_count + 1),
            max(lengths) / 3,
        )
        max_lag = max(int(max_lag), 1)
        rows = np.flatnonzero(is_usable & (self._sample_indices >= max_lag))
        self.rows = rows[:: 1 + len(rows) // options.max_rows]

        windows = self._build_windows(self.rows, max_lag)
        self._means = windows.sum(axis=0) / max(len(windows), 1)
        windows -= self._means
        self._gram = windows.T @ windows / max(len(windows), 1) + options.ridge * np.eye(
            windows.shape[1]
        )
        # With the regressors by increasing lag, one factorization holds the models of all lags.
        regressors = np.r_[np.flatnonzero(has_feedthrough), variable_count : len(self._gram)]
        columns = np.r_[regressors, input_count:variable_count]
        factor = np.linalg.cholesky(self._gram[np.ix_(columns, columns)])
        unexplained = np.cumsum(factor[-output_count:, ::-1] ** 2, axis=1)[:, ::-1]
        counts = has_feedthrough.sum() + variable_count * np.arange(1, max_lag + 1)
        inflation = (len(windows) + counts + 1) / np.maximum(len(windows) - counts - 1, 1e-3)
        log_errors = np.log(unexplained[:, counts] * inflation).mean(axis=0)
        has_many_gaps = np.mean(~is_observed) > options.max_gap_fraction
        self.log_prediction_error = np.inf if has_many_gaps else float(log_errors.min())

        lag = 1 + int(log_errors.argmin())
        count = counts[lag - 1]
        coefficients = np.zeros((output_count, variable_count * (lag + 1)))
        coefficients[:, regressors[:count]] = scipy.linalg.solve_triangular(
            factor[:count, :count], factor[-output_count:, :count].T, lower=True, trans=1
        ).T
        self.coefficients = coefficients.reshape(output_count, lag + 1, variable_count)
        self._errors = (
            windows[:, input_count:variable_count]
            - windows[:, : coefficients.shape[1]] @ coefficients.T
        )

    @property
    def lag(self) -> int:
        return self.coefficients.shape[1] - 1

    def detect_feedback(self, is_complete: Bool[np.ndarray, " samples"]) -> bool:
        """Return whether past prediction errors of the outputs help to predict an input.

        This is Granger's test. In open loop the errors are independent of all inputs, whereas the
        outputs themselves carry information on inputs beyond the regression's lags.
        """
        options, input_count = self.options, self.input_count
        variable_count, lag_count = self.values.shape[1], options.max_feedback_lag
        max_lag = len(self._gram) // variable_count - 1
        errors = np.zeros((len(self.values) + lag_count, variable_count - input_count))
        # An estimate in a gap depends on later samples, and its error shows in the next outputs.
        is_far_from_gap = np.convolve(~is_complete, np.ones(lag_count))[: len(is_complete)] == 0
        errors[lag_count + self.rows] = np.where(is_far_from_gap[self.rows, None], self._errors, 0)
        rows = np.flatnonzero(is_far_from_gap & (self._sample_indices >= max_lag))
        inputs = sliding_window_view(self.values[:, :input_count], max_lag + 1, axis=0)[
            rows - max_lag
        ]
        past_inputs = inputs[..., :-1].reshape(len(rows), input_count * max_lag)
        past_errors = np.hstack([errors[lag_count + rows - lag] for lag in range(lag_count + 1)])
        freedom = len(rows) - past_inputs.shape[1] - past_errors.shape[1] - 1
        if freedom <= 0 or not input_count:
            return False

        def remove_regression(targets: np.ndarray, regressors: np.ndarray) -> np.ndarray:
            regressors, targets = (
                regressors - regressors.mean(axis=0),
                targets - targets.mean(axis=0),
            )
            gram = regressors.T @ regressors + len(rows) * options.feedback_ridge * np.eye(
                regressors.shape[1]
            )
            return targets - regressors @ np.linalg.solve(gram, regressors.T @ targets)

        # Steps of a reference would swamp what the controller does between them. A feedthrough
        # cannot explain a simultaneous correlation that holds only for the small changes.
        changes = remove_regression(inputs[..., -1], past_inputs)
        changes *= changes.var(axis=0) > options.feedback_ridge  # The rest is rounding error.
        past_errors[:, : errors.shape[1]] = remove_regression(
            errors[lag_count + rows], np.hstack([changes, past_inputs])
        )
        limits = np.maximum(2 * np.median(np.abs(changes), axis=0), 0.05 * changes.std(axis=0))
        residuals = remove_regression(
            np.hstack([np.clip(changes, -limits, limits), past_errors]), past_inputs
        )
        changes, past_errors = np.hsplit(residuals, [input_count])
        unexplained = np.sum(remove_regression(changes, past_errors) ** 2, axis=0) + 1e-100
        ratios = (np.sum(changes**2, axis=0) / unexplained - 1) * freedom / past_errors.shape[1]
        p_value = scipy.special.fdtrc(past_errors.shape[1], freedom, max(ratios.max(), 0))
        return bool(p_value < options.feedback_p_value)

    def predict_gaps(self, is_observed: Bool[np.ndarray, "samples outputs"]) -> np.ndarray:
        """Return the centered outputs, with each missing one predicted from the earlier samples."""
        values, input_count = self.values.copy(), self.input_count
        coefficients = self.coefficients.reshape(len(self.coefficients), -1)
        intercepts = (
            self._means[input_count : values.shape[1]]
            - coefficients @ self._means[: coefficients.shape[1]]
        )
        limit = np.abs(values).max()
        for row in np.flatnonzero(~is_observed.all(axis=1) & (self._sample_indices >= self.lag)):
            predicted = intercepts + coefficients @ values[row - self.lag : row + 1][::-1].ravel()
            is_missing = ~is_observed[row]
            values[row, input_count:][is_missing] = np.clip(predicted[is_missing], -limit, limit)
        return values[:, input_count:]

    def realize_modes(self, order: int, has_gain: bool) -> list[Mode] | None:
        """Return the dominant modes of the plant, or with `has_gain` those of its predictor.

        Only A and C are set. The result is None if the lags are too few for `order`.
        """
        basis = self._predictor_basis if has_gain else self._plant_basis
        output_count = len(self.coefficients)
        if order > min(basis.shape[1], len(basis) - output_count):
            return None
        observability = basis[:, :order]
        A = np.linalg.lstsq(observability[:-output_count], observability[output_count:])[0]
        return decompose_system(A, np.zeros((order, 0)), observability[:output_count])

    def opposes_response(self, gains: Float[np.ndarray, "outputs inputs"]) -> np.ndarray:
        """Return which columns of `gains` oppose their input's step response, early or late."""
        sums = self.coefficients.sum(axis=1)
        input_sums, output_sums = np.hsplit(sums, [self.input_count])
        dc_gain = np.linalg.lstsq(np.eye(len(sums)) - output_sums, input_sums)[0]
        responses = np.array([self._plant_response.sum(axis=0), dc_gain])
        weights = 1 / (self._errors.var(axis=0)[:, None] + self.options.ridge)
        return np.any(np.sum(weights * gains * responses, axis=1) <= 0, axis=0)

    def has_unstable_plant(self, min_growth: float = 3.0) -> bool:
        """Return whether the response to the inputs grows within the regression's horizon."""
        early, late = np.array_split(self._plant_response, 2)
        return bool(np.abs(late).max() > min_growth * np.abs(early).max())

    @functools.cached_property
    def _predictor_basis(self) -> np.ndarray:
        markov = self.coefficients[:, 1:].swapaxes(0, 1)
        return self._compute_basis(np.pad(markov, ((0, 2 * self._horizon), (0, 0), (0, 0))))

    @functools.cached_property
    def _plant_basis(self) -> np.ndarray:
        return self._compute_basis(self._plant_response)

    @functools.cached_property
    def _plant_response(self) -> Float[np.ndarray, "lags outputs signals"]:
        """The impulse response to the inputs, or without any to the innovations."""
        input_count, lag = self.input_count, self.lag
        output_count = len(self.coefficients)
        forcing = (
            self.coefficients[..., :input_count].swapaxes(0, 1)
            if input_count
            else np.eye(output_count)[None]
        )
        response = np.pad(forcing, ((lag, 2 * self._horizon), (0, 0), (0, 0)))
        feedback = self.coefficients[:, :0:-1, input_count:].reshape(output_count, -1)
        for time in range(1, 2 * self._horizon):
            past = response[time : time + lag].reshape(lag * output_count, -1)
            response[lag + time] = np.clip(response[lag + time] + feedback @ past, -1e12, 1e12)
        return response[lag + 1 :]

    @property
    def _horizon(self) -> int:
        return max(self.lag, self.options.min_horizon)

    def _compute_basis(self, markov: Float[np.ndarray, "lags outputs signals"]) -> np.ndarray:
        """Return the free responses that the past signals excite, the strongest first."""
        variable_count, signal_count = self.values.shape[1], markov.shape[2]
        past_count = min(self._horizon, len(self._gram) // variable_count)
        hankel = markov[np.add.outer(np.arange(self._horizon), np.arange(past_count))]
        hankel = hankel.swapaxes(1, 2).reshape(-1, past_count * signal_count)
        columns = np.add.outer(
            variable_count * np.arange(past_count), np.arange(signal_count)
        ).ravel()
        weighted = hankel @ np.linalg.cholesky(self._gram[np.ix_(columns, columns)])
        return np.linalg.svd(weighted, full_matrices=False)[0]

    def _build_windows(self, rows: np.ndarray, lag: int) -> np.ndarray:
        """Return the signals at each of the rows and before it, the newest first."""
        return self.values[rows[:, None] - np.arange(lag + 1)].reshape(
            len(rows), (lag + 1) * self.values.shape[1]
        )
