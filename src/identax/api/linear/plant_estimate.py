"""The conversion of a fit to standardized records into the user's units."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from identax.api.linear.model import LinearModel, add_delays
from identax.common.validation import Names
from identax.prediction_error.fit import Fit
from identax.prediction_error.plant import extract_plant
from identax.prediction_error.records import Records


class Units(NamedTuple):
    """The signals are `mean + scale * standardized`."""

    mean: Float[np.ndarray, " variables"]
    scale: Float[np.ndarray, " variables"]


class PlantEstimate(NamedTuple):
    """The fields of a `StateSpaceFit` that depend on its parameters.

    Attributes:
        gain: K, for the states of `undelayed`.
        noise: The reflection coefficients of the disturbance.
        initial_states: The states of `undelayed` at each record's first aligned row.
    """

    model: LinearModel
    undelayed: LinearModel
    innovation_covariance: Float[np.ndarray, "outputs outputs"]
    baselines: Float[np.ndarray, "records outputs"]
    drift: Float[np.ndarray, "records outputs"]
    gain: Float[np.ndarray, "order outputs"]
    noise: Float[np.ndarray, "2 noise_order outputs"]
    initial_states: Float[np.ndarray, "records order"]


def convert_to_user_units(
    fit: Fit, records: Records, units: Units, dt: float, names: Names | None
) -> PlantEstimate:
    """Return the plant and the noise of `fit`."""
    plant, structure = extract_plant(fit, records), fit.structure
    A, B, C, D, K, _ = plant.system
    input_scale, output_scale = np.split(units.scale, [structure.input_count])
    state_scale = output_scale[0]  # With one output, C then holds only ones and zeros.
    undelayed = LinearModel(
        A,
        state_scale * B / input_scale,
        output_scale[:, None] / state_scale * C,
        output_scale[:, None] * D / input_scale,
        dt,
        offset=units.mean + units.scale * plant.offset,
        names=names,
    )
    with np.errstate(over="ignore", under="ignore"):  # The square of a unit may be out of range.
        covariance = output_scale[:, None] * fit.innovation_covariance * output_scale
    return PlantEstimate(
        model=add_delays(undelayed, structure.input_delays, structure.output_delays),
        undelayed=undelayed,
        innovation_covariance=covariance,
        baselines=plant.baselines * output_scale,
        drift=plant.drifts * output_scale / dt,
        gain=state_scale * K / output_scale,
        noise=np.asarray(fit.predictor.parameters.noise)[:, : structure.noise_orders[0]],
        initial_states=state_scale * plant.initial_states,
    )
