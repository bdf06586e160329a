"""The parameters of a predictor, and their positions in the optimizer's vector.

With the regressors z of `AlignedRecords`, the model is x⁺ = F x + G z and
y = C x + D u + offset + baseline + drift · t + v, where each column of v is an ARMA process. If the
outputs are among the regressors, with the coefficients K, this is the predictor of the plant
A = F + K C. So one stable filter covers the output-error, Box–Jenkins and innovations forms.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Complex, Float

from identax.common.types import NumericArray
from identax.lti.arma import build_arma_model
from identax.lti.kalman import InnovationsModel
from identax.lti.modal import (
    ModalSystem,
    Mode,
    SectionLayout,
    assemble_modes,
    build_dense_matrix,
    build_sections,
    list_modes,
)
from identax.prediction_error.structure import Structure

# The highest degree of a disturbance's polynomials.
MAX_NOISE_ORDER = 3


class Parameters(NamedTuple):
    """The shared parameters, and then the last four, of which each record has its own.

    Attributes:
        reflections: The poles of F.
        noise: The reflection coefficients of the disturbances' two polynomials.
        log_variances: The variances of the innovations, where they weight missing inputs.
        initial_states: What is added to the steady state at the start of a record. In the first
            record, the coefficients of the constant regressor stand for it.
    """

    reflections: Float[NumericArray, "2 sections"]
    G: Float[NumericArray, "2 sections regressors"]
    C: Float[NumericArray, "outputs 2 sections"]
    D: Float[NumericArray, "outputs inputs"]
    offsets: Float[NumericArray, " outputs"]
    noise: Float[NumericArray, "2 noise_order outputs"]
    log_variances: Float[NumericArray, " outputs"]
    initial_states: Float[NumericArray, "records 2 sections"]
    baselines: Float[NumericArray, "records outputs"]
    drifts: Float[NumericArray, "records outputs"]
    noise_states: Float[NumericArray, "records noise_order outputs"]


SHARED_FIELD_COUNT = Parameters._fields.index("initial_states")


@dataclasses.dataclass(frozen=True)
class Dimensions:
    """The sizes that determine the shapes of the parameters, and so the compiled program."""

    section_count: int
    input_count: int
    output_count: int
    regressor_count: int
    record_count: int

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        _, section_count, regressor_count = parameters.G.shape
        output_count, input_count = parameters.D.shape
        return cls(
            section_count, input_count, output_count, regressor_count, len(parameters.drifts)
        )

    @property
    def shared_count(self) -> int:
        return sum(self._sizes[:SHARED_FIELD_COUNT])

    @property
    def local_count(self) -> int:
        """The number of parameters of each record."""
        return sum(self._sizes[SHARED_FIELD_COUNT:])

    @property
    def size(self) -> int:
        return self.shared_count + self.record_count * self.local_count

    def unpack_vector(self, vector: NumericArray) -> Parameters:
        """Invert `pack_parameters`. NumPy arrays are views of `vector`."""
        blocks = vector[self.shared_count :].reshape(self.record_count, -1)
        fields, position = [], 0
        for index, shape in enumerate(self._list_shapes()):
            position *= index != SHARED_FIELD_COUNT
            source = vector if index < SHARED_FIELD_COUNT else blocks
            entries = source[..., position : position + math.prod(shape)]
            fields.append(entries.reshape(*source.shape[:-1], *shape))
            position += math.prod(shape)
        return Parameters(*fields)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self._list_shapes()]

    def _list_shapes(self) -> list[tuple[int, ...]]:
        states, outputs = (2, self.section_count), (self.output_count,)
        noise_states = MAX_NOISE_ORDER, self.output_count
        return [
            states,
            (*states, self.regressor_count),
            (*outputs, *states),
            (*outputs, self.input_count),
            outputs,
            (2, *noise_states),
            outputs,
            states,
            outputs,
            outputs,
            noise_states,
        ]


def pack_parameters(parameters: Parameters) -> np.ndarray:
    """Return the shared parameters, followed by those of each record."""
    shared, local = parameters[:SHARED_FIELD_COUNT], parameters[SHARED_FIELD_COUNT:]
    blocks = np.concatenate([field.reshape(len(field), -1) for field in local], axis=1)
    return np.concatenate([field.ravel() for field in (*shared, blocks)])


class Predictor(NamedTuple):
    """A model with its parameters. Its poles are the reflection coefficients' within `radius`."""

    structure: Structure
    layout: SectionLayout
    parameters: Parameters
    radius: float

    @classmethod
    def create_static(
        cls, structure: Structure, record_count: int, radius: float, section_count: int
    ) -> Self:
        """Return a model of order 0, with zeros for all parameters."""
        input_count, output_count = structure.input_count, len(structure.output_delays)
        regressor_count = input_count + 1 + output_count * structure.has_gain
        dimensions = Dimensions(
            section_count, input_count, output_count, regressor_count, record_count
        )
        layout = SectionLayout(np.zeros(section_count, bool), np.zeros((2, section_count), bool))
        return cls(structure, layout, dimensions.unpack_vector(np.zeros(dimensions.size)), radius)

    @property
    def order(self) -> int:
        return self.layout.order

    def replace_structure(self, **changes: object) -> Self:
        return self._replace(structure=dataclasses.replace(self.structure, **changes))

    def count_parameters(self) -> int:
        return self.structure.count_parameters(self.order, len(self.parameters.drifts))

    def replace_radius(self, radius: float) -> Self:
        """Return the same model with another bound on its poles."""
        return self._replace(radius=radius).replace_modes(
            self.list_modes(), len(self.layout.is_coupled)
        )

    def compute_poles(self) -> Complex[np.ndarray, " order"]:
        """Return the eigenvalues of F."""
        is_coupled, is_active = self.layout
        (a, _), (b, d) = build_sections(self.parameters.reflections, is_coupled, self.radius, np)
        return np.array([a + np.sqrt(b + 0j), d - np.sqrt(b + 0j)])[is_active]

    def list_modes(self) -> list[Mode]:
        """Return the modes. Their columns of B are those of G, and then the initial states."""
        reflections, G, C, *_ = self.parameters
        columns = np.concatenate([G, self.parameters.initial_states.transpose(1, 2, 0)], axis=2)
        return list_modes(
            ModalSystem(self.layout, np.asarray(reflections), columns, np.asarray(C)), self.radius
        )

    def replace_modes(self, modes: Sequence[Mode], section_count: int) -> Self:
        """Return the model with other modes, in the format of `list_modes`."""
        sizes = Dimensions.from_parameters(self.parameters)
        shape = sizes.output_count, sizes.regressor_count + sizes.record_count
        layout, reflections, columns, C = assemble_modes(modes, shape, section_count, self.radius)
        G, initial_states = np.split(columns, [sizes.regressor_count], axis=2)
        parameters = self.parameters._replace(
            reflections=reflections, G=G, C=C, initial_states=np.moveaxis(initial_states, -1, 0)
        )
        return self._replace(layout=layout, parameters=parameters)

    def find_used_parameters(self) -> Parameters:
        """Return a mask of the parameters that the structure has. The others must be zero."""
        structure, is_active = self.structure, self.layout.is_active
        sizes = Dimensions.from_parameters(self.parameters)
        mask = sizes.unpack_vector(np.zeros(sizes.size, bool))
        mask.reflections[:], mask.G[:], mask.C[:] = is_active, is_active[..., None], is_active
        mask.D[:], mask.offsets[:] = structure.feedthrough, True
        for polynomial, order in zip(mask.noise, structure.noise_orders, strict=True):
            polynomial[:order] = True
        mask.noise_states[:, : structure.noise_orders[0]] = True
        mask.baselines[1:], mask.drifts[:] = structure.has_baselines, structure.has_drift
        if structure.start.is_steady:
            mask.G[..., structure.input_count] = False
        else:
            mask.initial_states[1:] = is_active
        return mask

    def find_scale_parameters(self) -> Bool[np.ndarray, "outputs 2 sections"]:
        """Return the entries of C that `replace_modes` normalizes, which fix the states' basis."""
        C = np.asarray(self.parameters.C)
        errors = np.abs(C - 1)
        errors = np.where(self.layout.is_coupled, errors[:, :1] + np.abs(C[:, 1:]), errors)
        return np.arange(len(C))[:, None, None] == errors.argmin(axis=0)


def build_innovations_model(
    parameters: Parameters,
    is_coupled: Bool[NumericArray, " sections"],
    radius: float | NumericArray,
    xp: ModuleType,
) -> InnovationsModel:
    """Return the plant, padding included, as the response to v. Its last input is the constant."""
    output_count, input_count = parameters.D.shape
    F = build_dense_matrix(build_sections(parameters.reflections, is_coupled, radius, xp))
    G, C = parameters.G.reshape(len(F), -1), parameters.C.reshape(output_count, -1)
    K = G[:, input_count + 1 :]
    K = K if K.size else np.zeros((len(F), output_count))
    D = xp.hstack([parameters.D, parameters.offsets[:, None]])
    return InnovationsModel(
        F + K @ C, G[:, : input_count + 1] + K @ D, C, D, K, np.eye(output_count)
    )


def append_disturbance(
    plant: InnovationsModel, noise: Float[NumericArray, "2 order outputs"], xp: ModuleType
) -> InnovationsModel:
    """Return the model whose states are those of `plant`, and then those of its disturbance v."""
    arma = build_arma_model(noise, xp)
    zeros = functools.partial(np.zeros, dtype=plant.A.dtype)
    return plant._replace(
        A=xp.block([[plant.A, plant.K @ arma.C], [zeros((len(arma.A), len(plant.A))), arma.A]]),
        B=xp.vstack([plant.B, zeros((len(arma.A), plant.B.shape[1]))]),
        C=xp.hstack([plant.C, arma.C]),
        K=xp.vstack([plant.K, arma.K]),
    )
