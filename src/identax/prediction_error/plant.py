"""The plant of a fit, in standardized units, as deviations from an equilibrium."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from identax.lti.kalman import InnovationsModel
from identax.lti.modal import build_sections, compute_equilibrium
from identax.prediction_error.fit import Fit
from identax.prediction_error.parameters import Predictor, build_innovations_model
from identax.prediction_error.records import Records


class FittedPlant(NamedTuple):
    """The plant, and what each record adds to its response.

    Attributes:
        system: The matrices.
        offset: The equilibrium of the inputs and the outputs that is nearest to their means.
        initial_states: The state at each record's first aligned row.
        baselines: The offset of each record's outputs, at the end of the record.
        drifts: Their change in each sample.
    """

    system: InnovationsModel
    offset: Float[np.ndarray, " variables"]
    initial_states: Float[np.ndarray, "records order"]
    baselines: Float[np.ndarray, "records outputs"]
    drifts: Float[np.ndarray, "records outputs"]


def build_plant_matrices(predictor: Predictor) -> InnovationsModel:
    """Return `build_innovations_model` without its padding."""
    layout = predictor.layout
    A, B, C, D, K, covariance = build_innovations_model(
        predictor.parameters, layout.is_coupled, predictor.radius, np
    )
    states = layout.list_active_states()
    return InnovationsModel(
        A[np.ix_(states, states)], B[states], C[:, states], D, K[states], covariance
    )


def extract_plant(fit: Fit, records: Records) -> FittedPlant:
    """Return the plant. Its offset includes the mean of the disturbance over the records."""
    predictor, parameters, aligned = fit.predictor, fit.predictor.parameters, fit.alignment.records
    A, B, C, D, K, identity = map(np.asarray, build_plant_matrices(predictor))
    order, output_count = K.shape

    is_observed = np.asarray(aligned.pattern.is_observed)
    starts = np.flatnonzero(aligned.pattern.is_start)
    sums = np.add.reduceat(np.nan_to_num(fit.disturbances), starts)
    levels = np.asarray(parameters.baselines) + sums / np.maximum(
        np.add.reduceat(is_observed * 1, starts), 1
    )
    if not fit.structure.has_baselines:
        levels = np.tile(sums.sum(axis=0) / fit.sample_counts, (len(starts), 1))
    mean_level = levels.mean(axis=0)

    # An equilibrium (x, u, y) solves n + p equations, and the inputs' null space moves it.
    equations = np.block(
        [[A - np.eye(order), B[:, :-1], 0 * K], [C, D[:, :-1], -np.eye(output_count)]]
    )
    constants = np.concatenate([B[:, -1] + K @ mean_level, D[:, -1] + mean_level])
    orthogonal, triangular = np.linalg.qr(equations.T, mode="complete")
    basis, null_space = np.hsplit(orthogonal, [len(equations)])
    equilibrium = -basis @ scipy.linalg.solve_triangular(
        triangular[: len(equations)], constants, trans=1
    )
    reference = records.compute_reference(fit.structure.start)
    equilibrium -= (
        null_space @ np.linalg.lstsq(null_space[order:], equilibrium[order:] + reference)[0]
    )

    sections = build_sections(
        parameters.reflections, predictor.layout.is_coupled, predictor.radius, np
    )
    forcing = np.einsum("asq,rq->ras", parameters.G, aligned.steady_regressors)
    initial_states = parameters.initial_states + compute_equilibrium(sections, forcing, np)
    initial_states = initial_states.reshape(len(starts), -1)[
        :, predictor.layout.list_active_states()
    ]
    # A trend also reaches the outputs through K.
    trend_gain = np.eye(output_count) + C @ np.linalg.lstsq(np.eye(order) - A, K)[0]
    return FittedPlant(
        system=InnovationsModel(A, B[:, :-1], C, D[:, :-1], K, identity),
        offset=equilibrium[order:] + reference,
        initial_states=initial_states - equilibrium[:order],
        baselines=fit.structure.has_baselines * (levels - mean_level) @ trend_gain.T,
        drifts=parameters.drifts @ trend_gain.T / records.lengths.max(),
    )
