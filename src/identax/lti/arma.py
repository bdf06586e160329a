"""A disturbance in each output: A(q) v = C(q) e, with monic polynomials A and C in the delay q⁻¹.

Each polynomial is parameterized by its reflection coefficients. Its roots lie in the unit disk
exactly if those are in [−1, 1], and a coefficient of 1 in A gives an integrator.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Float

from identax.common.types import NumericArray
from identax.lti.kalman import InnovationsModel, SamplePattern, compute_kalman_gains


class ArmaFilter(NamedTuple):
    """The whitening filter of each output, at each sample.

    Attributes:
        autoregression: The coefficients of A after the leading 1.
        gains: The correction of the state for each whitened error.
        scales: The inverse standard deviation of each prediction error, relative to that of the
            innovations. It is zero where the output is missing.
    """

    autoregression: Float[Array, "order outputs"]
    gains: Float[Array, "#samples order outputs"]
    scales: Float[Array, "samples outputs"]


def convert_to_polynomial(
    reflections: Float[NumericArray, "order *series"], xp: ModuleType
) -> Float[NumericArray, "order *series"]:
    """Return the coefficients after the leading 1, by Levinson's recursion."""
    coefficients = reflections[:0]
    for reflection in reflections[:, None]:
        coefficients = xp.concatenate([coefficients - reflection * coefficients[::-1], -reflection])
    return coefficients


def convert_to_reflections(
    coefficients: Float[np.ndarray, "order *series"], limit: float
) -> Float[np.ndarray, "order *series"]:
    """Invert `convert_to_polynomial`. Each reflection coefficient is clipped to `limit` < 1."""
    reflections = np.zeros_like(coefficients)
    for index in reversed(range(len(coefficients))):
        reflection = reflections[index] = np.clip(-coefficients[index], -limit, limit)
        head = coefficients[:index]
        coefficients = (head + reflection * head[::-1]) / (1 - reflection**2)
    return reflections


def compute_state_variances(
    reflections: Float[np.ndarray, "2 order outputs"], sample_count: int
) -> Float[np.ndarray, " outputs"]:
    """Return the variance after `sample_count` samples from rest, for innovations of variance 1."""
    a, c = (np.vstack([np.ones(x.shape[1]), convert_to_polynomial(x, np)]) for x in reflections)
    impulse = np.eye(1, sample_count)[0]
    responses = (scipy.signal.lfilter(*pair, impulse) for pair in zip(c.T, a.T, strict=True))
    return np.array([response @ response for response in responses])


def build_arma_model(
    reflections: Float[NumericArray, "2 order outputs"], xp: ModuleType
) -> InnovationsModel:
    """Return the disturbances in observer form, with the states ordered by lag and then output."""
    _, order, output_count = reflections.shape
    a, c = (convert_to_polynomial(polynomial, xp) for polynomial in reflections)
    size, identity = order * output_count, np.eye(output_count)

    def stack_diagonals(rows: NumericArray) -> NumericArray:
        return (rows[:, :, None] * identity[None]).reshape(size, output_count)

    C = np.eye(output_count, size)
    A = np.eye(size, k=output_count) - stack_diagonals(a) @ C
    B, D = np.zeros((size, 0)), np.zeros((output_count, 0))
    return InnovationsModel(A, B, C, D, stack_diagonals(c - a), identity)


def build_arma_filter(
    reflections: Float[NumericArray, "2 order outputs"],
    pattern: SamplePattern,
    is_time_varying: bool,
) -> ArmaFilter:
    """Return the Kalman filter, or its steady state, which is exact if no sample is missing."""
    a, c = (jnp.asarray(convert_to_polynomial(polynomial, jnp)) for polynomial in reflections)
    if not is_time_varying:
        return ArmaFilter(a, (c - a)[None], jnp.asarray(pattern.is_observed, float))

    def compute_output_gains(
        own_reflections: NumericArray, is_observed: NumericArray
    ) -> tuple[Array, Array]:
        own_pattern = pattern._replace(
            is_observed=is_observed[:, None], input_variances=pattern.input_variances[:, :0]
        )
        model = build_arma_model(own_reflections[..., None], jnp)
        whitening, gain = compute_kalman_gains(model, own_pattern, jnp.zeros((1, len(a), len(a))))
        return gain[..., 0], whitening[:, 0, 0]

    return ArmaFilter(a, *jax.vmap(compute_output_gains, -1, -1)(reflections, pattern.is_observed))


def whiten_series(
    arma: ArmaFilter,
    pattern: SamplePattern,
    series: Float[NumericArray, "samples outputs columns"],
    initial_states: Float[NumericArray, "records order outputs"],
) -> Float[Array, "samples outputs columns"]:
    """Return the whitened prediction errors of each column, with zeros at missing samples."""
    is_time_varying = len(arma.gains) > 1
    shape = *arma.autoregression.shape, series.shape[-1]

    def advance_state(
        state: Array, sample: tuple[NumericArray, Array, Array | None, NumericArray, NumericArray]
    ) -> tuple[Array, Array]:
        values, scales, gains, is_start, record = sample
        if len(initial_states) > 1:
            state = jnp.where(is_start, initial_states[record][..., None], state)
        gains = arma.gains[0] if gains is None else gains
        errors = (scales[:, None] * (values - state[0]))[None]
        shifted = jnp.concatenate([state[1:], jnp.zeros_like(errors)])
        state = shifted - arma.autoregression[..., None] * state[:1] + gains[..., None] * errors
        return state, errors[0]

    gains = arma.gains if is_time_varying else None
    samples = series, arma.scales, gains, pattern.is_start, pattern.record_indices
    return lax.scan(advance_state, jnp.broadcast_to(initial_states[0][..., None], shape), samples)[
        1
    ]
