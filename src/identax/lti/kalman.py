"""The Kalman predictor of a model in innovations form, with missing outputs and inputs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from identax.common.types import NumericArray


class InnovationsModel(NamedTuple):
    """x⁺ = A x + B u + K e, y = C x + D u + e, where e is white with the given covariance."""

    A: Float[NumericArray, "states states"]
    B: Float[NumericArray, "states inputs"]
    C: Float[NumericArray, "outputs states"]
    D: Float[NumericArray, "outputs inputs"]
    K: Float[NumericArray, "states outputs"]
    covariance: Float[NumericArray, "outputs outputs"]


class SamplePattern(NamedTuple):
    """What is known at each sample of concatenated records.

    Attributes:
        is_observed: Which outputs were measured.
        input_variances: The variance of each input's error, which is zero unless it was imputed.
        is_start: Which samples begin a record.
        record_indices: The record of each sample.
    """

    is_observed: Bool[NumericArray, "samples outputs"]
    input_variances: Float[NumericArray, "samples inputs"]
    is_start: Bool[NumericArray, " samples"]
    record_indices: Int[NumericArray, " samples"]


class KalmanGains(NamedTuple):
    """The filter at each sample.

    Attributes:
        whitening: The lower triangular matrix that gives the prediction errors unit covariance.
            Its columns for missing outputs are zero.
        gain: The correction of the next state for each whitened error.
    """

    whitening: Float[Array, "samples outputs outputs"]
    gain: Float[Array, "samples states outputs"]


class Prediction(NamedTuple):
    """One-step predictions, their whitened errors, and the resulting corrections of the state."""

    outputs: Float[Array, "samples outputs"]
    whitened_errors: Float[Array, "samples outputs"]
    corrections: Float[Array, "samples states"]


def compute_kalman_gains(
    model: InnovationsModel,
    pattern: SamplePattern,
    initial_covariances: Float[Array, "records states states"],
) -> KalmanGains:
    """Run the Riccati recursion. While nothing is missing, a known state stays known."""
    A, B, C, D, K, covariance = map(jnp.asarray, model)
    identity = jnp.eye(len(C))
    noise_cross, noise_square = K @ covariance, K @ covariance @ K.T

    def advance_covariance(P: Array, sample: SamplePattern) -> tuple[Array, KalmanGains]:
        P = jnp.where(sample.is_start, initial_covariances[sample.record_indices], P)
        is_observed, input_variances = sample.is_observed[None], sample.input_variances[None]
        AP, BU = A @ P, B * input_variances
        error_covariance = C @ P @ C.T + (D * input_variances) @ D.T + covariance
        error_covariance = jnp.where(is_observed & is_observed.T, error_covariance, identity)
        whitening = jnp.where(is_observed, _invert_cholesky_factor(error_covariance), 0)
        gain = (AP @ C.T + BU @ D.T + noise_cross) @ whitening.T
        P = AP @ A.T + BU @ B.T + noise_square - gain @ gain.T
        return (P + P.T) / 2, KalmanGains(whitening, gain)

    return lax.scan(advance_covariance, initial_covariances[0], pattern)[1]


def compute_square_root_gains(
    model: InnovationsModel,
    pattern: SamplePattern,
    initial_factors: Float[Array, "records states states"],
) -> KalmanGains:
    """Return `compute_kalman_gains` for the covariances S Sᵀ, up to the whitened errors' signs.

    Updating S by QR keeps a covariance positive however ill-conditioned it is, as that of an
    unknown initial state can be. It has no derivative where S is singular, as it is in a fit.
    """
    A, B, C, D, K, covariance = map(jnp.asarray, model)
    count, identity, noise_factor = len(C), jnp.eye(len(C)), jnp.linalg.cholesky(covariance)

    def advance_factor(S: Array, sample: SamplePattern) -> tuple[Array, KalmanGains]:
        S = jnp.where(sample.is_start, initial_factors[sample.record_indices], S)
        is_observed, deviations = (
            sample.is_observed[:, None],
            jnp.sqrt(sample.input_variances)[None],
        )
        # A missing output has an independent error of variance 1, which corrects nothing.
        errors = jnp.where(is_observed, jnp.hstack([C @ S, D * deviations, noise_factor]), 0)
        errors = jnp.hstack([errors, jnp.where(is_observed, 0, identity)])
        states = jnp.hstack([A @ S, B * deviations, K @ noise_factor, jnp.zeros_like(K)])
        factor = jnp.linalg.qr(jnp.vstack([errors, states]).T, mode="r").T
        whitening = solve_triangular(factor[:count, :count], identity, lower=True)
        gains = KalmanGains(jnp.where(is_observed.T, whitening, 0), factor[count:, :count])
        return factor[count:, count:], gains

    return lax.scan(advance_factor, initial_factors[0], pattern)[1]


def run_kalman_predictor(
    model: InnovationsModel,
    gains: KalmanGains,
    pattern: SamplePattern,
    u: Float[Array, "samples inputs"],
    y: Float[NumericArray, "samples outputs"],
    initial_states: Float[Array, "records states"],
) -> Prediction:
    """Predict each sample of `y`, which must be finite, from the earlier ones."""
    A, B, C, D = map(jnp.asarray, model[:4])

    def advance_state(
        x: Array, sample: tuple[SamplePattern, KalmanGains, Array, NumericArray]
    ) -> tuple[Array, Prediction]:
        known, (whitening, gain), inputs, outputs = sample
        x = jnp.where(known.is_start, initial_states[known.record_indices], x)
        predicted = C @ x + D @ inputs
        errors = whitening @ (outputs - predicted)
        correction = gain @ errors
        return A @ x + B @ inputs + correction, Prediction(predicted, errors, correction)

    return lax.scan(advance_state, initial_states[0], (pattern, gains, u, y))[1]


def _invert_cholesky_factor(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    if len(matrix) == 1:
        return lax.rsqrt(matrix)
    return solve_triangular(jnp.linalg.cholesky(matrix), jnp.eye(len(matrix)), lower=True)
