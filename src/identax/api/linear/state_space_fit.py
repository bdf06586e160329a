"""The result of `fit_state_space`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from identax._jax.tracing import is_traced
from identax.api.entry_point import entry_point
from identax.api.linear.comparison import (
    Comparison,
    read_model_signals,
    score_outputs,
    simulate_signals,
)
from identax.api.linear.initial_state import compute_initial_state
from identax.api.linear.misfit_curve import MisfitCurve
from identax.api.linear.model import LinearModel, add_delays
from identax.api.linear.noise_model import build_augmented_model, build_tracking_model
from identax.api.linear.plant_estimate import PlantEstimate, Units
from identax.api.linear.state_space_summary import format_summary_rows
from identax.api.linear.system_matrix import compute_matrix_jvps, replace_system_matrix
from identax.api.result import StatusResult
from identax.common.types import NumericArray, TableInput
from identax.common.validation import require_level, validate_integer
from identax.data.arrays import read_finite_array
from identax.data.formats import DataFormat
from identax.data.imputation import estimate_missing_values
from identax.data.records import compute_sample_indices
from identax.data.signals import Signals
from identax.inference.delta_method import Band, Estimate, propagate_by_finite_differences
from identax.lti.frequency import build_system_matrix, compute_zeros
from identax.lti.kalman import InnovationsModel
from identax.lti.prediction import predict_outputs
from identax.lti.simulation import MAX_SAMPLES, validate_response_size
from identax.prediction_error.estimator import Estimator, EstimatorOptions
from identax.prediction_error.parameters import Predictor
from identax.prediction_error.records import Records
from identax.prediction_error.structure import Delays
from identax.prediction_error.uncertainty import estimate_matrix_deviations

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")


def _cache_in_slot(method: Callable[[StateSpaceFit], T]) -> Callable[[StateSpaceFit], T]:
    """Compute a value on first use. Concurrent callers store equal values, and need no lock."""

    @functools.wraps(method)
    def get_cached_value(fit: StateSpaceFit) -> T:
        fit._require_unbatched()
        cache = getattr(fit, "_cache", {})
        if method.__name__ not in cache:
            cache = cache | {method.__name__: method(fit)}
            object.__setattr__(fit, "_cache", cache)
        return cache[method.__name__]

    return get_cached_value


class StateSpaceFit(StatusResult):
    """A linear plant and its noise, fitted to records, with confidence bands and predictions.

    Its bands are first-order, pointwise, and hold for the chosen order and dead times.

    Attributes:
        curve: The misfit at each order that was tried.
        feedback_detected: Whether the outputs affect the inputs, as in a closed loop.
    """

    curve: MisfitCurve
    feedback_detected: bool = eqx.field(static=True)
    _estimate: PlantEstimate
    _predictor: Predictor
    # The measured inputs and then the measured outputs.
    _values: Float[np.ndarray, "samples variables"]
    _outlier_mask: Bool[np.ndarray, "samples variables"]
    _records: Records
    _units: Units
    _format: DataFormat = eqx.field(static=True)
    _requires_stability: bool = eqx.field(static=True)
    _stability_warning: str = eqx.field(static=True)

    # A slot keeps cached values out of `__dict__`, and so out of the pytree, copies and pickles.
    __slots__ = ("_cache",)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    @property
    def model(self) -> LinearModel:
        """The plant, in the user's units, with offsets, and with states for the dead times."""
        return self._estimate.model

    @property
    def undelayed(self) -> LinearModel:
        """The plant without those states."""
        return self._estimate.undelayed

    @property
    def baselines(self) -> Float[np.ndarray, "records outputs"]:
        """What each experiment's outputs add to the model's; zero unless they differ."""
        return self._estimate.baselines

    @property
    def drift(self) -> Float[np.ndarray, "records outputs"]:
        """The slope of a linear trend in each experiment's outputs, per unit of time, or zero."""
        return self._estimate.drift

    @property
    def innovation_covariance(self) -> Float[np.ndarray, "outputs outputs"]:
        """The covariance of the one-step prediction errors e."""
        return self._estimate.innovation_covariance

    @property
    def kalman_gain(self) -> Float[np.ndarray, "states outputs"]:
        """K of x⁺ = A x + B u + K e, for the states of `noise_model`."""
        return np.asarray(self._build_augmented_model().K)

    @property
    def noise_model(self) -> LinearModel:
        """The model from e to the outputs, which has K as its B, and the identity as its D.

        Its first states are those of `model`. Any others hold a disturbance with its own dynamics,
        which the inputs do not drive.
        """
        A, _, C, _, K, _ = self._build_augmented_model()
        outputs = self.model._select_names(self.model.outputs)
        names = outputs and (*(f"innovation of {name}" for name in outputs), *outputs)
        return LinearModel(A, K, C, np.eye(len(C)), self.model.dt, names=names)

    @property
    def outlier_mask(self) -> Any:
        """Which outputs were left out as outliers or sentinels, in the format of `y`."""
        return self._format.restore(self._outlier_mask[..., len(self.delays) :].copy())

    @property
    def initial_state(self) -> Float[np.ndarray, "*records order"]:
        """The state of `model` at the first sample; a row for each record."""
        self._require_unbatched()
        states = np.array(
            [compute_initial_state(self, k) for k in range(len(self._format.lengths))]
        )
        return states[0] if self._format.container == "one" else states

    @property
    @_cache_in_slot
    def comparison(self) -> Comparison:
        """The simulation of the fitted data, with baselines and drift, and without outliers.

        Without inputs there is nothing to simulate, so it holds the one-step predictions.
        """
        input_count, trends = len(self.delays), self._compute_trends()
        values = np.where(self._outlier_mask, np.nan, self._values)
        signals = Signals(values, self._format, input_count, None, None)
        if not input_count:
            predicted, mask = self._predict_signals(signals, 1), self._outlier_mask
            return score_outputs(self.model, signals, predicted, predicted, "predicted", mask)
        detrended = signals._replace(values=values - np.pad(trends, ((0, 0), (input_count, 0))))
        simulated, projected = (trends + x for x in simulate_signals(self.model, detrended))
        return score_outputs(
            self.model,
            signals,
            simulated,
            projected,
            outlier_mask=self._outlier_mask[:, input_count:],
        )

    @property
    def order(self) -> int:
        """The number of states of `model`."""
        return self.model.order

    @property
    def delays(self) -> Delays:
        """Each input's dead time, in samples."""
        return self._predictor.structure.input_delays

    @property
    def output_delays(self) -> Delays:
        """The additional dead time of each output."""
        return self._predictor.structure.output_delays

    @property
    def stable(self) -> bool:
        """Whether every pole lies inside the unit circle."""
        self._require_unbatched()
        return bool(np.all(np.abs(self.undelayed.poles()) < 1))

    @property
    def covariance(self) -> Float[np.ndarray, "entries entries"]:
        """The covariance of the entries of [A B; C D] of `undelayed`, row by row."""
        deviations = self._estimate_matrix().deviations
        deviations = deviations.reshape(len(deviations), -1)
        return deviations.T @ deviations

    @entry_point
    def predict(self, u: TableInput | None, y: TableInput, horizon: int = 1) -> Any:
        """Predict each output from the inputs, and the outputs up to `horizon` samples earlier.

        `u` and `y` are as in `compare`, and the result has the format of `y`. A record's initial
        state is fitted to its first samples: one for each state of `noise_model`, and ten more.
        """
        signals = read_model_signals(self.model, u, y)
        return signals.format.restore(self._predict_signals(signals, horizon))

    def band(self, function: Callable[[LinearModel], ArrayLike], level: float = 0.95) -> Band:
        """Return any smooth function of `model`, with its band.

        The function is called twice for each parameter. The poles of a dead time are exactly
        zero, and have no error.
        """
        require_level(level)

        def evaluate_at_matrix(matrix: np.ndarray) -> ArrayLike:
            undelayed = replace_system_matrix(self.undelayed, matrix)
            return function(add_delays(undelayed, self.delays, self.output_delays))

        estimate = propagate_by_finite_differences(evaluate_at_matrix, self._estimate_matrix())
        return estimate.compute_band(level)

    def poles(self, level: float = 0.95) -> Band:
        """Return the poles of `undelayed`, with their bands."""
        require_level(level)
        return self._propagate(LinearModel.poles).compute_band(level)

    def zeros(self, level: float = 0.95) -> Band:
        """Return the invariant zeros of `undelayed`, with their bands."""
        require_level(level)
        return self._estimate_zeros().compute_band(level)

    def step_response(self, samples: int | None = None, level: float = 0.95) -> Band:
        """Return the step response with its band; by default until it settles."""
        self._require_inputs()
        require_level(level)
        if samples is None:
            samples = self._estimate_settling_samples()
        else:
            samples = validate_integer(samples, "samples", 1, MAX_SAMPLES)
        response_count = 1 + len(self._estimate_matrix().deviations)
        validate_response_size(self.undelayed.state_space, samples, response_count)
        undelayed = self._propagate(LinearModel.step_response, samples)
        responses = np.concatenate([undelayed.value[None], undelayed.deviations])
        for (i, j), delay in np.ndenumerate(self._predictor.structure.compute_total_delays()):
            responses[..., i, j] = np.pad(responses[..., i, j], ((0, 0), (delay, 0)))[:, :samples]
        return Estimate(responses[0], responses[1:]).compute_band(level)

    def frequency_response(self, omega: ArrayLike, level: float = 0.95) -> tuple[Band, Band]:
        """Return the magnitude and the phase, in radians, at increasing frequencies."""
        self._require_inputs()
        require_level(level)
        omega = np.ravel(read_finite_array(omega, "omega"))
        gain, deviations = self._propagate(LinearModel.frequency_response, omega)
        # log(gain) has the log of the magnitude as its real part, and the phase as its imaginary.
        log_deviations = deviations / gain
        magnitude = Estimate(np.abs(gain), log_deviations.real * np.abs(gain)).compute_band(level)
        delay_phase = (
            self.model.dt * omega[:, None, None] * self._predictor.structure.compute_total_delays()
        )
        phase = Estimate(np.unwrap(np.angle(gain), axis=0) - delay_phase, log_deviations.imag)
        return magnitude._replace(low=np.maximum(magnitude.low, 0)), phase.compute_band(level)

    def plot(self) -> Figure:
        """Draw each measured output beside its simulation."""
        return self.comparison.plot()

    def plot_step(self, samples: int | None = None, level: float = 0.95) -> Figure:
        """Draw the step responses with their bands."""
        from identax.plotting.linear import plot_step

        response = self.step_response(samples, level)
        return plot_step(response, self.model.dt, *self.model._format_signal_labels())

    def plot_bode(self, omega: ArrayLike | None = None, level: float = 0.95) -> Figure:
        """Draw the Bode diagrams with their bands; by default up to the Nyquist frequency."""
        from identax.plotting.linear import plot_bode

        if omega is None:
            omega = self._build_frequency_grid()
        magnitude, phase = self.frequency_response(omega, level)
        return plot_bode(np.ravel(omega), magnitude, phase, *self.model._format_signal_labels())

    def plot_poles(self, level: float = 0.95) -> Figure:
        """Draw the poles and the zeros with their confidence ellipses."""
        from identax.plotting.linear import plot_roots

        require_level(level)
        return plot_roots(self._propagate(LinearModel.poles), self._estimate_zeros(), level)

    def _require_inputs(self) -> None:
        if not self.delays:
            raise ValueError(
                "the fit has no inputs, since u was None; fit.noise_model has the responses to the "
                "innovations"
            )

    def _estimate_settling_samples(
        self, settled_fraction: float = 0.005, min_radius: float = 0.6, min_samples: int = 10
    ) -> int:
        """Return the samples in which the slowest mode decays to `settled_fraction`.

        An unstable mode grows by the inverse of that, and a mode is at least as slow as a pole at
        `min_radius`. Dead times are added to a count between `min_samples` and the longest record.
        """
        spectral_radius = np.abs(self.undelayed.poles()).max(initial=min_radius)
        rate = abs(np.log(spectral_radius)) + np.finfo(float).eps
        sample_count = max(-np.log(settled_fraction) / rate, min_samples)
        sample_count = min(sample_count, max(self._format.lengths))
        return (
            int(sample_count + self._predictor.structure.compute_total_delays().max(initial=0))
            + self.undelayed.lag
        )

    def _build_frequency_grid(self, point_count: int = 300, min_angle: float = 0.3) -> np.ndarray:
        """Return frequencies from `min_angle` radians per settling time up to the Nyquist one."""
        lowest = min_angle / self._estimate_settling_samples()
        return np.geomspace(lowest, np.pi, point_count) / self.model.dt

    def _estimate_zeros(self) -> Estimate:
        zeros, matrix = compute_zeros(self.undelayed.state_space), self._estimate_matrix()
        deviations = np.einsum("zi,kij,zj->kz", zeros.left, matrix.deviations, zeros.right)
        return Estimate(zeros.values, deviations)

    def _create_estimator(self) -> Estimator:
        return Estimator(self._records, self._requires_stability, EstimatorOptions())

    @_cache_in_slot
    def _estimate_matrix(self) -> Estimate:
        """Return [A B; C D] of `undelayed` with its deviations."""
        deviations = estimate_matrix_deviations(self._predictor, self._create_estimator())
        row_scale, column_scale = (
            np.r_[np.full(self.undelayed.order, self._units.scale[len(self.delays)]), scale]
            for scale in reversed(np.split(self._units.scale, [len(self.delays)]))
        )
        matrix = np.asarray(build_system_matrix(self.undelayed.state_space, np))
        return Estimate(matrix, row_scale[:, None] * deviations / column_scale)

    def _propagate(self, function: Callable[..., NumericArray], *args: object) -> Estimate:
        """Return `function(undelayed, *args)` with its deviations, by autodiff."""
        result = compute_matrix_jvps(function, self.undelayed, *self._estimate_matrix(), args)
        return Estimate(*jax.device_get(result))

    def _build_augmented_model(self) -> InnovationsModel:
        self._require_unbatched()
        return build_augmented_model(self._estimate, self._predictor.structure)

    def _predict_signals(self, signals: Signals, horizon: int) -> np.ndarray:
        horizon = validate_integer(horizon, "horizon", 1)
        if is_traced(signals.values):
            raise TypeError("predictions at a horizon cannot be traced; use fit.model.simulate")
        input_count, lengths, offset = (
            signals.input_count,
            signals.format.lengths,
            np.asarray(self.model.offset),
        )
        u, y = np.hsplit(np.asarray(signals.values) - offset, [input_count])
        scales = self._units.scale[input_count:]
        model = build_tracking_model(
            self._build_augmented_model(), self._predictor.structure, scales
        )
        u, variances = estimate_missing_values(u, lengths)
        return offset[input_count:] + predict_outputs(
            model, u, variances, y, lengths, horizon, scales
        )

    def _compute_trends(self) -> Float[np.ndarray, "samples outputs"]:
        """Return what the baselines and the drift add to the fitted outputs."""
        lengths = self._format.lengths
        times = self.model.dt * (compute_sample_indices(lengths) - np.repeat(lengths, lengths))
        return (
            np.repeat(self.baselines, lengths, axis=0)
            + np.repeat(self.drift, lengths, axis=0) * times[:, None]
        )

    def _get_columns(self) -> dict[str, NumericArray]:
        score = {} if self._get_batch_shape() else {"fit": self.comparison.fit}
        return score | self.undelayed._get_columns()

    def _format_rows(self) -> dict[str, str]:
        return format_summary_rows(self)
