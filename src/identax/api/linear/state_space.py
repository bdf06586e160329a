"""`fit_state_space`: a linear model from inputs and outputs, chosen from the data."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from tqdm import tqdm

from identax._jax.tracing import is_traced
from identax.api.entry_point import entry_point
from identax.api.linear.misfit_curve import MisfitCurve
from identax.api.linear.plant_estimate import Units, convert_to_user_units
from identax.api.linear.state_space_arguments import read_constraints, standardize_signals
from identax.api.linear.state_space_fit import StateSpaceFit
from identax.api.linear.state_space_warnings import format_stability_warning, list_warnings
from identax.common.blas import BLAS_LIMIT
from identax.common.status import Status, emit_warning
from identax.common.types import TableInput
from identax.data.arrays import validate_positive
from identax.data.signals import read_signals
from identax.model_selection.excitation import is_persistently_exciting
from identax.model_selection.families import FamilySelector
from identax.model_selection.options import InitialStateChoice, NoiseChoice
from identax.model_selection.selection import ModelSelector, Selection


@entry_point
def fit_state_space(
    u: TableInput | None,
    y: TableInput,
    order: int | None = None,
    *,
    delay: int | Sequence[int] | str | None = None,
    noise: NoiseChoice = "auto",
    feedthrough: bool | Literal["auto"] = "auto",
    initial_state: InitialStateChoice = "auto",
    outliers: Literal["auto", "keep"] = "auto",
    stable: bool = False,
    dt: float | None = None,
) -> StateSpaceFit:
    """Return the linear plant from `u` to `y`, with a model of its noise, by maximum likelihood.

    The Bayesian information criterion makes every choice that no keyword fixes. Offsets are
    fitted, and the units of the signals do not matter. This cannot be traced.

    Args:
        u: The inputs, with time down the rows: an array, a series or a frame, or a list with one
            for each experiment. NaN is missing. None fits a model of the outputs alone.
        y: The outputs, likewise.
        order: The number of the plant's states, besides any that hold dead times.
        delay: The dead time in samples, for all the inputs or for each, or "auto" to find them.
            That is the default unless `order` is given, when it is 0.
        noise: "output_error" minimizes the simulation error. With "innovations", the noise drives
            the plant's states through a Kalman gain.
        feedthrough: Whether D is fitted, or zero.
        initial_state: "steady" if each record starts in a steady state, or else "estimate".
        outliers: "keep" fits all values. By default gross outliers and sentinels are left out.
        stable: Whether to constrain the model to be stable, regardless of the data.
        dt: The sample time. The default is that of a frame's index, or 1.

    Warns:
        FitWarning: If the data do not determine the gain, the model is not stable, the experiments
            have different baselines, or the status is not `Status.CONVERGED`.

    Example:
        >>> random = np.random.default_rng(0)
        >>> u = random.normal(size=1000)
        >>> y = 20 + ix.LinearModel(0.8, 1, 1).simulate(u) + 0.1 * random.normal(size=1000)
        >>> fit = ix.fit_state_space(u, y)
        >>> fit.order, round(fit.model.dc_gain.item(), 1)
        (1, 5.0)
    """
    signals = read_signals(u, y)
    if is_traced(signals.values):
        raise TypeError(
            "fit_state_space chooses among models, so it cannot run under jit, vmap or grad; use "
            'ident(w, inputs, order=..., exact="inputs", offset=True) there'
        )
    constraints = read_constraints(
        signals, order, delay, noise, feedthrough, initial_state, outliers, stable
    )
    dt = validate_positive((signals.dt or 1.0) if dt is None else dt, "dt")
    values, mean, scale, sentinels, spikes = standardize_signals(
        signals, constraints.removes_outliers
    )
    lengths, units = signals.format.lengths, Units(mean, scale)

    # NumPy's idle threads would spin on the cores that the compiled steps need.
    with BLAS_LIMIT.hold(), _create_progress_bar() as progress_bar:
        families = FamilySelector(constraints, progress_bar.update)
        selector = ModelSelector(values, lengths, signals.input_count, families)
        selection = selector.select_model(sentinels, spikes)
        fit, records = selection.fit, selection.choice.estimator.records
        estimate = convert_to_user_units(fit, records, units, dt, signals.names)
        status = fit.status if is_persistently_exciting(fit) else Status.UNDETERMINED
        spectral_radius = np.abs(np.linalg.eigvals(estimate.undelayed.A)).max(initial=0)
        result = StateSpaceFit(
            _status=jax.device_put(np.int32(status)),
            _estimate=estimate,
            curve=_build_misfit_curve(selection, estimate.model.order),
            feedback_detected=selection.choice.has_feedback,
            _values=np.array(signals.values),
            _outlier_mask=selection.outlier_mask,
            _records=records,
            _predictor=fit.predictor,
            _units=units,
            _format=signals.format,
            _requires_stability=constraints.stable,
            _stability_warning=""
            if stable
            else format_stability_warning(spectral_radius, max(lengths)),
        )
        messages = list_warnings(result, selection, constraints)
    for message in messages:
        emit_warning(message)
    return result


def _create_progress_bar(delay_seconds: float = 10.0) -> tqdm:
    """Return a bar that appears after `delay_seconds`, which compilation alone does not take."""
    return tqdm(desc="fit_state_space", unit=" fits", delay=delay_seconds, leave=False)


def _build_misfit_curve(selection: Selection, order_with_delays: int) -> MisfitCurve:
    """Return the relative misfit at each order, with the states of the dead times counted."""
    fit = selection.fit
    orders, misfits = zip(*selection.choice.misfits.items(), strict=True)
    orders = np.array(orders) + order_with_delays - fit.order
    return MisfitCurve(orders, np.array(misfits), chosen=order_with_delays, relative=True)
