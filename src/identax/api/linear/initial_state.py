"""The state of a `StateSpaceFit`'s model, dead times included, at the start of a record."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from identax.api.linear.noise_model import build_tracking_model
from identax.lti.prediction import estimate_initial_state
from identax.prediction_error.structure import Start

if TYPE_CHECKING:
    from identax.api.linear.state_space_fit import StateSpaceFit


def compute_initial_state(fit: StateSpaceFit, record: int) -> Float[np.ndarray, " order"]:
    """Return the fitted state, with the assumed past in the states of the dead times."""
    structure, (mean, scale) = fit._predictor.structure, fit._units
    if structure.start is Start.UNKNOWN_INPUTS:
        return _estimate_from_first_samples(fit, record)
    inputs = slice(structure.input_count)
    level = (
        mean[inputs] + scale[inputs] * fit._records.compute_input_levels(structure.start)[record]
    )
    level = level - np.asarray(fit.model.offset)[inputs]
    state = np.r_[
        np.repeat(level, fit.delays),
        fit._estimate.initial_states[record],
        np.zeros(sum(fit.output_delays)),
    ]
    A, B, _, _ = map(np.asarray, fit.model.state_space)
    for _ in range(max(fit.output_delays)):
        state = A @ state + B @ level
    return state


def _estimate_from_first_samples(
    fit: StateSpaceFit, record: int, extra_samples: int = 200
) -> Float[np.ndarray, " order"]:
    """Return the state for a fit that has none before its dead times end."""
    structure, records, (mean, scale) = fit._predictor.structure, fit._records, fit._units
    sample_count = min(records.lengths[record], fit.order + extra_samples)
    rows = records.first_rows[record] + np.arange(sample_count)
    values = np.hstack([records.inputs, np.where(records.is_observed, records.outputs, np.nan)])
    deviations = mean - np.asarray(fit.model.offset) + scale * values[rows]
    u, y = np.hsplit(deviations, [structure.input_count])
    output_scales = scale[structure.input_count :]
    without_trends = dataclasses.replace(structure, has_drift=False, has_baselines=False)
    model = build_tracking_model(fit._build_augmented_model(), without_trends, output_scales)
    estimate = estimate_initial_state(model, u, y - fit._compute_trends()[rows], output_scales)
    return estimate.mean[: fit.order]
