"""Predictions at any horizon from records whose initial states are unknown."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from identax.common.buckets import round_up_to_bucket
from identax.data.records import compute_sample_indices
from identax.lti.kalman import (
    InnovationsModel,
    Prediction,
    SamplePattern,
    compute_square_root_gains,
    run_kalman_predictor,
)


class StateEstimate(NamedTuple):
    """A state with the covariance `factor @ factor.T`."""

    mean: Float[np.ndarray, " states"]
    factor: Float[np.ndarray, "states states"]


def estimate_initial_state(
    model: InnovationsModel,
    u: Float[np.ndarray, "samples inputs"],
    y: Float[np.ndarray, "samples outputs"],
    output_scales: Float[np.ndarray, " outputs"],
    prior_width: float = 100.0,
) -> StateEstimate:
    """Return the state that minimizes the one-step prediction errors. `y` has NaN in its gaps.

    A priori, each state moves the outputs by `prior_width` times their `output_scales`.
    """
    A, B, C, D, K, covariance = map(np.asarray, model)
    # The state is `affine` times the initial state with a 1 appended, and so are the errors.
    affine, errors = np.eye(len(A), len(A) + 1), []
    for inputs, outputs in zip(u, y, strict=True):
        error = -C @ affine
        error[:, -1] += outputs - D @ inputs
        error[np.isnan(outputs)] = 0
        affine = A @ affine + K @ error
        affine[:, -1] += B @ inputs
        errors.append(error)
    effects = np.abs(errors / output_scales[:, None]).max(axis=(0, 1))[:-1]
    prior = prior_width / np.where(effects > 0, effects, np.inf)
    rows = (errors / np.sqrt(np.diag(covariance))[:, None]).reshape(-1, len(A) + 1)
    left, values, right = np.linalg.svd(np.vstack([rows[:, :-1] * prior, np.eye(len(A))]), False)
    root = prior[:, None] * right.T / values
    return StateEstimate(-root @ (rows[:, -1] @ left[: len(rows)]), root)


def predict_outputs(
    model: InnovationsModel,
    u: Float[np.ndarray, "samples inputs"],
    input_variances: Float[np.ndarray, "samples inputs"],
    y: Float[np.ndarray, "samples outputs"],
    lengths: tuple[int, ...],
    horizon: int,
    output_scales: Float[np.ndarray, " outputs"],
    extra_initial_samples: int = 10,
) -> Float[np.ndarray, "samples outputs"]:
    """Predict each output from the inputs, and from the outputs up to `horizon` samples earlier.

    A record's initial state comes from its first samples: one for each state, and
    `extra_initial_samples` more. `y` has NaN in its gaps.
    """
    sample_indices, window = compute_sample_indices(lengths), len(model.A) + extra_initial_samples
    records = zip(*(np.split(x, np.cumsum(lengths)[:-1]) for x in (u, y)), strict=True)
    estimates = [
        estimate_initial_state(model, inputs[:window], outputs[:window], output_scales)
        for inputs, outputs in records
    ]
    record_indices = np.repeat(np.arange(len(lengths)), lengths)
    pattern = SamplePattern(~np.isnan(y), input_variances, sample_indices == 0, record_indices)
    padding = round_up_to_bucket(len(y)) - len(y)
    series = jax.tree.map(
        lambda x: np.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)),
        (pattern, u, np.nan_to_num(y)),
    )
    prediction = _run_filter(model, *series, *map(np.array, zip(*estimates, strict=True)))
    predicted, _, corrections = (np.array(x)[: len(y)] for x in prediction)

    # Remove the effect of the corrections that the samples within the horizon made.
    response = np.asarray(model.C)
    for lag in range(1, min(horizon, max(lengths))):
        predicted[lag:] -= (sample_indices[lag:, None] >= lag) * (corrections[:-lag] @ response.T)
        response = response @ np.asarray(model.A)
    return predicted


@jax.jit
def _run_filter(
    model: InnovationsModel,
    pattern: SamplePattern,
    u: Array,
    y: Array,
    means: Array,
    factors: Array,
) -> Prediction:
    gains = compute_square_root_gains(model, pattern, factors)
    return run_kalman_predictor(model, gains, pattern, u, y, means)
