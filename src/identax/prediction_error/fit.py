"""A fitted model, with the statistics of its errors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from identax.common.status import Status
from identax.inference.autoregression import AutoregressiveNoise
from identax.prediction_error.likelihood import MIN_VARIANCE
from identax.prediction_error.parameters import Predictor
from identax.prediction_error.records import Alignment
from identax.prediction_error.structure import Structure


class Fit(NamedTuple):
    """A fitted model.

    Attributes:
        criterion: The value of `Criterion`, by which fits are compared.
        information_factor: An upper triangular root of the shared parameters' information.
        residuals: The terms of the sum of squares, at the aligned rows.
        simulated: The prediction without the disturbance.
        innovations: The one-step prediction errors, with zeros at missing outputs.
    """

    predictor: Predictor
    alignment: Alignment
    deviance: float
    criterion: float
    status: Status
    information_factor: Float[np.ndarray, "shared shared"]
    residuals: Float[np.ndarray, "rows outputs"]
    simulated: Float[np.ndarray, "rows outputs"]
    innovations: Float[np.ndarray, "rows outputs"]

    @property
    def order(self) -> int:
        return self.predictor.order

    @property
    def structure(self) -> Structure:
        return self.predictor.structure

    @property
    def sample_counts(self) -> np.ndarray:
        """The number of predicted measurements of each output."""
        return np.maximum(np.sum(self.alignment.records.pattern.is_observed, axis=0), 1)

    @property
    def variances(self) -> Float[np.ndarray, " outputs"]:
        """The mean square of each output's innovations."""
        return np.sum(self.innovations**2, axis=0) / self.sample_counts + MIN_VARIANCE

    @property
    def innovation_covariance(self) -> Float[np.ndarray, "outputs outputs"]:
        scaled = self.innovations / np.sqrt(self.sample_counts)
        return scaled.T @ scaled

    @property
    def misfit(self) -> float:
        """The root mean square of the innovations."""
        return float(np.sqrt(self.variances.mean()))

    @property
    def disturbances(self) -> Float[np.ndarray, "rows outputs"]:
        """The outputs minus `simulated`, with NaN where they are not observed."""
        records = self.alignment.records
        return np.where(records.pattern.is_observed, records.outputs - self.simulated, np.nan)

    @property
    def simulation_variances(self) -> Float[np.ndarray, " outputs"]:
        """The variance of each output's `disturbances`."""
        errors, counts = np.nan_to_num(self.disturbances), self.sample_counts
        mean_squares = np.sum(errors**2, axis=0) / counts
        return np.maximum(mean_squares - (errors.sum(axis=0) / counts) ** 2, MIN_VARIANCE)

    def compute_correlation_times(self) -> Float[np.ndarray, " outputs"]:
        """Return the number of innovations per independent one, which is 1 if they are white."""
        pattern = self.alignment.records.pattern
        lengths = tuple(np.bincount(pattern.record_indices))
        errors = np.where(pattern.is_observed, self.innovations, np.nan)
        return np.array(
            [
                AutoregressiveNoise.fit(x[:, None], lengths).compute_correlation_time()
                for x in errors.T
            ]
        )
