"""The initial state with which a state-space model fits a record best, by its free responses."""

import numpy as np
from jaxtyping import Float

from identax.lti.realization import StateSpace
from identax.lti.simulation import BlockSimulationOptions, simulate_state_space


def simulate_from_best_states(
    system: StateSpace,
    u: Float[np.ndarray, "samples inputs"],
    y: Float[np.ndarray, "samples outputs"],
    lengths: tuple[int, ...],
    rank_tolerance: float = 1e-11,
) -> Float[np.ndarray, "samples outputs"] | None:
    """Return the response to `u` that is closest to `y`, which has NaN in its gaps.

    This needs no kernel, whose coefficients cannot hold many poles near 1. It returns None if the
    powers of A grow or cancel too much, where the projection is accurate instead.
    """
    free_responses = _compute_free_responses(system, max(lengths))
    if free_responses is None:
        return None
    order = free_responses.shape[-1]
    simulated = np.array(simulate_state_space(system, u, lengths, np.zeros((len(lengths), order))))
    for first, length in zip(np.cumsum(lengths) - lengths, lengths, strict=True):
        errors = y[first : first + length] - simulated[first : first + length]
        is_observed, responses = ~np.isnan(errors), free_responses[:length]
        basis = responses[is_observed]
        norms = np.abs(basis).max(axis=0, initial=0)
        norms = np.where(norms > 0, norms, 1)
        state = np.linalg.lstsq(basis / norms, errors[is_observed], rank_tolerance)[0] / norms
        simulated[first : first + length] += responses @ state
    return simulated


def _compute_free_responses(
    system: StateSpace, sample_count: int
) -> Float[np.ndarray, "samples outputs order"] | None:
    power, responses = np.asarray(system.A), np.asarray(system.C)
    output_count, order = responses.shape
    while len(responses) < sample_count * output_count:
        # This is about the spectral radius of |power|, which is independent of the states' units.
        cancellation = np.trace(np.linalg.matrix_power(np.abs(power), 4)) ** 0.25
        if not cancellation < BlockSimulationOptions.max_cancellation**0.5:
            return None
        responses, power = np.vstack([responses, responses @ power]), power @ power
    return responses[: sample_count * output_count].reshape(sample_count, output_count, order)
