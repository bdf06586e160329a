"""A block-diagonal parameterization of a stable system.

The states come in sections of two. A coupled section holds a complex pair of poles, or two real
poles that may merge into one. An uncoupled section holds two independent real poles. Each section
has two reflection coefficients, and its poles lie within a given radius exactly if both are in
[−1, 1]. Unlike the coefficients of a polynomial, these stay well conditioned when many poles
cluster near 1, as those of an oversampled system do.
"""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from identax.common.types import NumericArray


class SectionLayout(NamedTuple):
    """Which sections are coupled, and which states are in use. The others are padding."""

    is_coupled: Bool[NumericArray, " sections"]
    is_active: Bool[NumericArray, "2 sections"]

    @property
    def order(self) -> int:
        return int(self.is_active.sum())

    def list_active_states(self) -> Int[np.ndarray, " order"]:
        """Return the indices of the states in use among the flattened ones, section by section."""
        return np.arange(self.is_active.size).reshape(2, -1).T[np.asarray(self.is_active).T]


class Mode(NamedTuple):
    """A subsystem with one or two states."""

    A: Float[np.ndarray, "states states"]
    B: Float[np.ndarray, "states columns"]
    C: Float[np.ndarray, "outputs states"]


class ModalSystem(NamedTuple):
    """Sections with their rows of B and their columns of C."""

    layout: SectionLayout
    reflections: Float[np.ndarray, "2 sections"]
    B: Float[np.ndarray, "2 sections columns"]
    C: Float[np.ndarray, "outputs 2 sections"]


def build_sections(
    reflections: Float[NumericArray, "2 sections"],
    is_coupled: Bool[NumericArray, " sections"],
    radius: float | NumericArray,
    xp: ModuleType,
) -> Float[NumericArray, "2 2 sections"]:
    """Return each section's block of A. A coupled one is [a 1; b a], with the poles a ± √b."""
    first, second = radius * reflections
    center = first * (1 + reflections[1]) / 2
    zero = xp.zeros_like(center)
    coupled = xp.array([[center, zero + 1], [center**2 - radius * second, center]])
    return xp.where(is_coupled[None, None], coupled, xp.array([[first, zero], [zero, second]]))


def build_dense_matrix(
    sections: Float[NumericArray, "2 2 sections"],
) -> Float[NumericArray, "states states"]:
    """Return A for the flattened states."""
    count = sections.shape[-1]
    return (sections[:, None] * np.eye(count)[None, :, None]).reshape(2 * count, 2 * count)


def advance_sections(
    sections: Float[Array, "2 2 sections"], states: Float[Array, "2 sections"]
) -> Float[Array, "2 sections"]:
    """Return A x."""
    return sections[:, 0] * states[:1] + sections[:, 1] * states[1:]


def compute_equilibrium(
    sections: Float[NumericArray, "2 2 sections"],
    forcing: Float[NumericArray, "records 2 sections"],
    xp: ModuleType,
    min_determinant: float = 1e-20,
) -> Float[NumericArray, "records 2 sections"]:
    """Return x = A x + forcing. It is zero for zero forcing, also with a pole at 1."""
    (a, b), (c, d) = sections[:, :, None]
    determinant = xp.maximum((1 - a) * (1 - d) - b * c, min_determinant)
    first, second = forcing[:, 0], forcing[:, 1]
    rows = (1 - d) * first + b * second, c * first + (1 - a) * second
    return xp.stack(rows, axis=1) / determinant[:, None]


def simulate_sections(
    sections: Float[Array, "2 2 sections"],
    forcing: Float[Array, "samples 2 sections"],
    initial_states: Float[Array, "records 2 sections"],
    is_start: Bool[NumericArray, " samples"],
    record_indices: Int[NumericArray, " samples"],
) -> Float[Array, "samples 2 sections"]:
    """Return the states of x⁺ = A x + forcing, over concatenated records."""

    def advance_state(
        states: Array, sample: tuple[Array, NumericArray, NumericArray]
    ) -> tuple[Array, Array]:
        increment, is_first, record = sample
        if len(initial_states) > 1:
            states = jnp.where(is_first, initial_states[record], states)
        return advance_sections(sections, states) + increment, states

    return lax.scan(advance_state, initial_states[0], (forcing, is_start, record_indices))[1]


def decompose_system(A: np.ndarray, B: np.ndarray, C: np.ndarray) -> list[Mode]:
    """Return the modes of a system with distinct poles."""
    poles, vectors = np.linalg.eig(A)
    columns, blocks = [], []
    for pole, vector in zip(poles, vectors.T, strict=True):
        if pole.imag > 0:
            columns += [vector.real, vector.imag]
            blocks.append(np.array([[pole.real, pole.imag], [-pole.imag, pole.real]]))
        elif pole.imag == 0:
            columns.append(vector.real)
            blocks.append(np.array([[pole.real]]))
    basis = np.column_stack(columns)
    boundaries = np.cumsum([len(block) for block in blocks])[:-1]
    rows = np.split(np.linalg.lstsq(basis, B)[0], boundaries)
    return list(map(Mode, blocks, rows, np.hsplit(C @ basis, boundaries)))


def list_modes(system: ModalSystem, radius: float, min_separation: float = 1e-6) -> list[Mode]:
    """Return the modes in use. Two real poles stay in one mode only if they nearly coincide."""
    is_coupled, is_active = system.layout
    sections, modes = np.asarray(build_sections(system.reflections, is_coupled, radius, np)), []
    for index in np.flatnonzero(is_active[0]):
        A, B, C = sections[..., index], system.B[:, index], system.C[..., index]
        if is_coupled[index]:
            if A[1, 0] < min_separation**2:
                modes.append(Mode(A, B, C))
                continue
            spread = np.sqrt(A[1, 0]) * np.array([1, -1])
            basis = np.array([[1, 1], spread])
            A, B, C = np.diag(A[0, 0] + spread), np.linalg.solve(basis, B), C @ basis
        modes += [
            Mode(A[k, k, None, None], B[[k]], C[:, [k]]) for k in range(2) if is_active[k, index]
        ]
    return modes


def assemble_modes(
    modes: Sequence[Mode], shape: tuple[int, int], section_count: int, radius: float
) -> ModalSystem:
    """Return the modes in sections, slowest first. `shape` holds the rows of C and columns of B.

    In the output that a mode affects most, its part of C is 1 for its first state and otherwise 0.
    """
    output_count, column_count = shape
    pairs, singles = _pair_real_modes([mode for mode in modes if len(mode.A) == 1])
    pairs = [_normalize_pair(mode) for mode in (*pairs, *(x for x in modes if len(x.A) == 2))]
    pairs.sort(key=lambda mode: -abs(mode.A[0, 0] ** 2 - mode.A[1, 0]))
    singles.sort(key=lambda mode: -abs(mode.A[0, 0]))

    reflections, is_active = np.zeros((2, section_count)), np.zeros((2, section_count), bool)
    B, C = np.zeros((2, section_count, column_count)), np.zeros((output_count, 2, section_count))
    for index, mode in enumerate(pairs):
        center = mode.A[0, 0] / radius
        second = np.clip(center**2 - mode.A[1, 0] / radius**2, -1 + np.finfo(float).eps, 1)
        reflections[:, index] = 2 * center / (1 + second), second
        is_active[:, index], B[:, index], C[..., index] = True, mode.B, mode.C
    for count, mode in enumerate(singles):
        state = count % 2, len(pairs) + count // 2
        scale = mode.C.flat[np.abs(mode.C).argmax()] or 1.0
        reflections[state], is_active[state] = mode.A[0, 0] / radius, True
        B[state], C[:, *state] = mode.B[0] * scale, mode.C[:, 0] / scale
    layout = SectionLayout(np.arange(section_count) < len(pairs), is_active)
    return ModalSystem(layout, np.clip(reflections, -1, 1), B, C)


def _pair_real_modes(
    modes: Sequence[Mode], min_cosine: float = 0.9, min_separation: float = 1e-6
) -> tuple[list[Mode], list[Mode]]:
    """Join the closest poles that appear in the same outputs, and return the pairs and the rest."""
    poles = [mode.A[0, 0] for mode in modes]
    directions = [mode.C[:, 0] / (np.linalg.norm(mode.C) or 1.0) for mode in modes]

    def compute_distance(indices: tuple[int, int]) -> float:
        first, second = (poles[index] for index in indices)
        return abs(first - second) / (1 + min_separation - first * second)

    pairs, unpaired = [], set(range(len(modes)))
    for i, j in sorted(itertools.combinations(unpaired, 2), key=compute_distance):
        if {i, j} <= unpaired and abs(directions[i] @ directions[j]) > min_cosine:
            unpaired -= {i, j}
            second = poles[j] - min_separation * (abs(poles[i] - poles[j]) < min_separation / 2)
            B, C = np.vstack([modes[i].B, modes[j].B]), np.hstack([modes[i].C, modes[j].C])
            pairs.append(Mode(np.diag([poles[i], second]), B, C))
    return pairs, [modes[index] for index in sorted(unpaired)]


def _normalize_pair(mode: Mode) -> Mode:
    """Return a mode with two states in the observer form of its dominant output."""
    center = np.trace(mode.A) / 2
    deviation = mode.A - center * np.eye(2)
    square = (deviation @ deviation)[0, 0]
    magnitudes = np.abs(square) * np.sum(mode.C**2, axis=1) + np.sum((mode.C @ deviation) ** 2, 1)
    row = mode.C[magnitudes.argmax()]
    transform = np.array([row, row @ deviation])
    A = np.array([[center, 1], [square, center]])
    return Mode(A, transform @ mode.B, np.linalg.lstsq(transform.T, mode.C.T)[0].T)
