"""Dead times as additional states of a model."""

from types import ModuleType

import numpy as np
import scipy
from jaxtyping import Int

from identax.common.types import NumericArray
from identax.lti.realization import StateSpace


def delay_state_space(
    system: StateSpace, input_delays: tuple[int, ...], output_delays: tuple[int, ...]
) -> StateSpace:
    """Return the system with a shift register at each input and at each output."""
    system = _connect_in_series(_build_shift_registers(input_delays), system)
    return _connect_in_series(system, _build_shift_registers(output_delays))


def find_dead_times(
    system: StateSpace, xp: ModuleType, tolerance: float = 1e-8
) -> Int[NumericArray, " outputs"]:
    """Return, for each output, the longest delay beyond one sample with which an input affects it.

    A Markov parameter below `tolerance` times the largest one of its input and output is zero.
    """
    A, B, C, D = map(xp.asarray, system)
    power, observability = A, C[None]
    while len(observability) < len(A):
        observability = xp.concatenate([observability, observability @ power[None]])
        power = power @ power
    markov = xp.abs(xp.concatenate([D[None], observability[: len(A)] @ B[None]]))
    # An unstable mode is discounted, or its late response would make its first one appear zero.
    growth = xp.maximum(xp.abs(xp.trace(power)), 1) ** (1 / len(observability))
    markov = markov / growth ** np.arange(len(markov), dtype=float)[:, None, None]
    first_lags = xp.argmax(markov > tolerance * markov.max(axis=0, keepdims=True), axis=0)
    return xp.maximum(first_lags.max(axis=1) - 1, 0)


def _build_shift_registers(delays: tuple[int, ...]) -> StateSpace:
    """Return the system that delays signal k by `delays[k]` samples."""
    registers = [
        StateSpace(
            A=np.eye(delay, k=-1),
            B=np.eye(delay, 1),
            C=np.eye(1, delay, delay - 1),
            D=np.full((1, 1), float(delay == 0)),
        )
        for delay in delays
    ]
    matrices = zip(*registers, strict=True)
    return StateSpace(*(np.asarray(scipy.linalg.block_diag(*blocks)) for blocks in matrices))


def _connect_in_series(first: StateSpace, second: StateSpace) -> StateSpace:
    """Return the system in which the outputs of `first` are the inputs of `second`."""
    A1, B1, C1, D1 = map(np.asarray, first)
    A2, B2, C2, D2 = map(np.asarray, second)
    return StateSpace(
        A=np.block([[A1, np.zeros((len(A1), len(A2)))], [B2 @ C1, A2]]),
        B=np.vstack([B1, B2 @ D1]),
        C=np.hstack([D2 @ C1, C2]),
        D=D2 @ D1,
    )
