"""The error of a model on records, and tests of its residuals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from identax._jax.tracing import get_array_namespace, is_traced
from identax.api.linear.correlations import Correlations, build_correlations
from identax.api.linear.model import LinearModel
from identax.api.linear.smoothing import compute_closest_trajectory
from identax.api.result import BatchedResult
from identax.common.status import emit_warning
from identax.common.summary import format_numbers
from identax.common.types import NumericArray, TableInput
from identax.common.validation import validate_integer
from identax.data.formats import DataFormat
from identax.data.imputation import bridge_inputs, impute_inputs
from identax.data.records import Samples, compute_sample_indices
from identax.data.signals import Signals, read_signals
from identax.data.time_grid import check_sample_time
from identax.inference.residual_tests import run_input_correlation_test, run_ljung_box_test
from identax.lti.delays import find_dead_times
from identax.lti.free_response import simulate_from_best_states
from identax.lti.realization import StateSpace
from identax.model_selection.scoring import compute_fit_percentages, count_by_record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The default of `lags` in the three methods that take it.
DEFAULT_LAGS = 25
# The test against the inputs stores samples × lags values, and solves a system of size lags.
MAX_LAGS = 1000


class Comparison(BatchedResult):
    """Measured outputs beside a model's simulation or prediction of them.

    Attributes:
        fit: 100 · max(0, 1 − ‖y − ŷ‖ / ‖y − ȳ‖), over all the outputs together. It is lower
            where the initial states number more than a tenth of the measured outputs.
        output_fits: The same for each output.
    """

    fit: Float[NumericArray, ""]
    output_fits: Float[NumericArray, " outputs"]
    # The measured inputs and then the measured outputs.
    _values: Samples
    _simulated: Samples
    # The simulation with missing inputs as unknowns, for the residual tests. None if traced.
    _projected: Samples | None
    _outlier_mask: Bool[np.ndarray, "samples outputs"] | None
    _label: str = eqx.field(static=True)
    _format: DataFormat = eqx.field(static=True)
    _input_labels: tuple[str, ...] = eqx.field(static=True)
    _output_labels: tuple[str, ...] = eqx.field(static=True)
    _dt: float = eqx.field(static=True)

    @property
    def simulated(self) -> Any:
        """The model's outputs, in the format of `y`."""
        return self._format.restore(self._simulated.copy())

    @property
    def residuals(self) -> Any:
        """The measured outputs minus the simulated ones, in the format of `y`."""
        return self._format.restore(self._get_measured_outputs() - self._simulated)

    def whiteness(self, lags: int = DEFAULT_LAGS) -> Correlations:
        """Return each residual's autocorrelation, and the Ljung–Box test that it is white.

        The largest lag is `lags`, or a quarter of the longest record if that is less.
        """
        lags = validate_integer(lags, "lags", 1, MAX_LAGS)
        residuals = self._compute_test_residuals()
        return build_correlations(run_ljung_box_test(residuals, self._format.lengths, lags))

    def input_correlation(self, lags: int = DEFAULT_LAGS) -> Correlations:
        """Return each residual's correlation with each input, and a test that it is zero.

        The test allows for colored residuals. A correlation with earlier inputs, at positive lags,
        indicates unmodeled dynamics, and one with later inputs feedback. The lags run from
        `-lags` to `lags`, which is limited as in `whiteness`.
        """
        lags = validate_integer(lags, "lags", 1, MAX_LAGS)
        residuals, inputs = self._compute_test_residuals(), self._interpolate_inputs()
        test = run_input_correlation_test(residuals, inputs, self._format.lengths, lags)
        return build_correlations(test)

    def plot(self) -> Figure:
        """Draw each measured output beside its simulation, with the gaps marked."""
        from identax.plotting.series import plot_records

        self._require_unbatched()
        figure = plot_records(
            self._get_measured_outputs(),
            self._simulated,
            self._format.lengths,
            self._output_labels,
            self._dt,
            ("measured", self._label),
            self._outlier_mask,
        )
        for axes, fit in zip(figure.axes, self.output_fits, strict=False):
            axes.set_title(f"fit {fit:.1f}%", loc="left", fontsize="medium")
        return figure

    def plot_residuals(self, lags: int = DEFAULT_LAGS) -> Figure:
        """Draw the residuals' autocorrelations, and their correlations with the inputs."""
        from identax.plotting.linear import plot_correlations

        whiteness, input_correlation = self.whiteness(lags), self.input_correlation(lags)
        return plot_correlations(
            whiteness, input_correlation, self._input_labels, self._output_labels
        )

    def _get_measured_outputs(self) -> Samples:
        return self._values[..., len(self._input_labels) :]

    def _compute_test_residuals(self, rounding_tolerance: float = 1e-8) -> np.ndarray:
        """Return the residuals to test, and warn if the tests are invalid.

        Residuals below `rounding_tolerance` times their output's standard deviation become zero.
        """
        self._require_unbatched()
        if message := self._format_missing_input_warning():
            emit_warning(f"the tests are not to be trusted: {message}")
        y = np.asarray(self._values)[:, len(self._input_labels) :]
        residuals = y - np.asarray(self._simulated if self._projected is None else self._projected)
        exceeds_rounding = np.nanstd(residuals, axis=0) > rounding_tolerance * np.nanstd(y, axis=0)
        return residuals * exceeds_rounding

    def _interpolate_inputs(self) -> np.ndarray:
        """Return the inputs with their short gaps interpolated."""
        input_count = len(self._input_labels)
        return bridge_inputs(self._values, self._format.lengths, input_count)[:, :input_count]

    def _format_missing_input_warning(self, max_missing_ratio: float = 0.07) -> str:
        """Return why the residual tests are invalid, or "" if they are valid.

        The tests treat a missing input as an unknown, which absorbs one residual. They hold for up
        to `max_missing_ratio` such unknowns per sample that has a measured output.
        """
        missing_mask = np.isnan(self._interpolate_inputs())
        output_gaps = np.isnan(self._values)[:, len(self._input_labels) :]
        measured_count = np.sum(~output_gaps.all(axis=1))
        max_missing_count = 0 if self._projected is None else max_missing_ratio * measured_count
        if missing_mask.sum() <= max_missing_count:
            return ""
        return (
            f"{missing_mask.any(axis=1).mean():.0%} of the samples lack an input "
            f"({missing_mask.sum()} values, for {measured_count} samples with an output)"
        )

    def _format_fits(self) -> str:
        if len(self._output_labels) == 1:
            return f"{self.fit:.1f}%"
        labeled_fits = zip(self._output_labels, self.output_fits, strict=True)
        details = ", ".join(f"{label} {fit:.1f}%" for label, fit in labeled_fits)
        return f"{self.fit:.1f}% ({details})"

    def _get_batch_shape(self) -> tuple[int, ...]:
        return self.fit.shape

    def _get_columns(self) -> dict[str, NumericArray]:
        columns = {"fit": self.fit}
        for index, label in enumerate(self._output_labels):
            columns[f"fit of {label}"] = self.output_fits[..., index]
        return columns

    def _format_rows(self) -> dict[str, str]:
        if np.isnan(self.fit):
            return {"fit": format_numbers(self.fit, 4)}
        if message := self._format_missing_input_warning():
            return {"fit": self._format_fits(), "residuals not tested": message}
        lines = {"fit": self._format_fits(), "white residuals": self.whiteness().verdict()}
        if self._input_labels:
            lines["independent of inputs"] = self.input_correlation().verdict()
        return lines


def read_model_signals(model: LinearModel, u: TableInput | None, y: TableInput) -> Signals:
    """Return the signals in the model's order, and raise if they do not match it."""
    model._require_causal_partition()
    signals = read_signals(
        u, y, model._select_names(model.inputs), model._select_names(model.outputs)
    )
    input_count, output_count = signals.input_count, signals.values.shape[1] - signals.input_count
    if (input_count, output_count) != (len(model.inputs), len(model.outputs)):
        raise ValueError(
            f"u and y have {input_count} and {output_count} columns, but the model has "
            f"{len(model.inputs)} inputs and {len(model.outputs)} outputs; time must run down "
            "the rows"
        )
    check_sample_time(signals.dt, model.dt)
    return signals


def simulate_signals(model: LinearModel, signals: Signals) -> tuple[Samples, Samples | None]:
    """Return a `Comparison`'s simulated outputs, and its projected ones."""
    _require_scorable_record(model, signals)
    lengths = signals.format.lengths
    inputs, outputs = (
        signals.values[:, : signals.input_count],
        signals.values[:, signals.input_count :],
    )
    weights = np.where(np.isin(np.arange(model.variables), model.inputs), np.inf, 1)[None]
    model_column_order = np.argsort([*model.inputs, *model.outputs])

    def project_outputs(inputs: Samples) -> tuple[Samples, str]:
        w = get_array_namespace(inputs, outputs).hstack([inputs, outputs])[:, model_column_order]
        trajectory, message = compute_closest_trajectory(model, w, signals.format, weights)
        return trajectory[:, np.array(model.outputs)], message

    imputed, simulated = impute_inputs(inputs, lengths), None
    if isinstance(model._representation, StateSpace) and not is_traced(model, signals.values):
        offset = np.zeros(model.variables) if model.offset is None else np.asarray(model.offset)
        input_offset, output_offset = np.split(offset, [signals.input_count])
        deviations = np.asarray(imputed) - input_offset, np.asarray(outputs) - output_offset
        simulated = simulate_from_best_states(model.state_space, *deviations, lengths)
        simulated = None if simulated is None else simulated + output_offset
    if simulated is None:
        simulated, message = project_outputs(imputed)
        if message:
            emit_warning(message)
    projected = None if is_traced(simulated) else simulated
    if projected is not None and np.isnan(inputs).any():
        projected, _ = project_outputs(bridge_inputs(inputs, lengths, signals.input_count))
    return simulated, projected


def score_outputs(
    model: LinearModel,
    signals: Signals,
    simulated: Samples,
    projected: Samples | None,
    label: str = "simulated",
    outlier_mask: Bool[np.ndarray, "samples outputs"] | None = None,
) -> Comparison:
    """Return the comparison for outputs from an initial state that was fitted to each record.

    The states of a dead time reproduce any outputs until it ends, so those are not scored.
    """
    xp, lengths = get_array_namespace(signals.values, simulated), signals.format.lengths
    outputs, state_count = signals.values[:, signals.input_count :], float(sum(model.lags))
    if model.inputs and model.lag > 1:
        system = model.state_space
        dead_times = find_dead_times(system, get_array_namespace(system))
        outputs = xp.where(
            compute_sample_indices(lengths)[:, None] < dead_times[None], np.nan, outputs
        )
        state_count = xp.maximum(state_count - dead_times.sum(dtype=float), 0)
    fits = compute_fit_percentages(outputs, simulated, lengths, state_count, xp)
    input_labels, output_labels = model._format_signal_labels()
    return Comparison(
        fit=fits.overall,
        output_fits=fits.by_output,
        _values=signals.values,
        _simulated=simulated,
        _projected=projected,
        _outlier_mask=outlier_mask,
        _label=label,
        _format=signals.format,
        _input_labels=input_labels,
        _output_labels=output_labels,
        _dt=model.dt,
    )


def _require_scorable_record(model: LinearModel, signals: Signals) -> None:
    outputs = signals.values[:, signals.input_count :]
    if is_traced(outputs):
        return
    max_measured_count = count_by_record(~np.isnan(outputs), signals.format.lengths, np).max()
    state_count = sum(model.lags)
    if max_measured_count <= state_count:
        raise ValueError(
            f"y has at most {max_measured_count} measured values in a record, which the model's "
            f"{state_count} initial states fit exactly whatever the model is; use longer records"
        )
