"""The plant and the disturbance of a `StateSpaceFit` as one model in innovations form."""

import numpy as np
import scipy
from jaxtyping import Float

from identax.api.linear.plant_estimate import PlantEstimate
from identax.lti.kalman import InnovationsModel
from identax.prediction_error.parameters import append_disturbance
from identax.prediction_error.structure import Structure


def build_augmented_model(estimate: PlantEstimate, structure: Structure) -> InnovationsModel:
    """Return the model with the states of `estimate.model`, and then those of the disturbance."""
    A, B, C, D = map(np.asarray, estimate.model.state_space)
    register_counts = sum(structure.input_delays), sum(structure.output_delays)
    K = np.pad(estimate.gain, (register_counts, (0, 0)))
    plant = InnovationsModel(A, B, C, D, K, estimate.innovation_covariance)
    return append_disturbance(plant, estimate.noise, np)


def build_tracking_model(
    model: InnovationsModel,
    structure: Structure,
    output_scales: Float[np.ndarray, " outputs"],
    min_relative_variance: float = 1e-10,
) -> InnovationsModel:
    """Return the model for new records, with states for any baselines and drifts of their own.

    The Riccati recursion would lose a variance below `min_relative_variance` to rounding.
    """
    output_count = len(model.C)
    trend_size = 2 if structure.has_drift else int(structure.has_baselines)
    trend = np.kron(np.triu(np.ones((trend_size, trend_size))), np.eye(output_count))
    new_rows = (0, len(trend)), (0, 0)
    return model._replace(
        A=np.asarray(scipy.linalg.block_diag(model.A, trend)),
        B=np.pad(model.B, new_rows),
        C=np.hstack([model.C, np.eye(output_count, len(trend))]),
        K=np.pad(model.K, new_rows),
        covariance=model.covariance + np.diag(min_relative_variance * output_scales**2),
    )
