"""The criterion by which fits of different structures are compared."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

from identax.prediction_error.fit import Fit
from identax.prediction_error.likelihood import MIN_VARIANCE
from identax.prediction_error.parameters import Predictor
from identax.prediction_error.records import Alignment, Records
from identax.prediction_error.structure import Start


@dataclasses.dataclass
class Criterion:
    """The Bayesian information criterion (BIC), with priors against two implausible kinds of model.

    Attributes:
        simulation_variances: The variances of the simulation error that each order can reach, as
            far as the search has recorded them.
        max_disturbance_ratio, disturbance_weight: Beyond this ratio to those, the log variance of
            a disturbance has this weight, where that of the innovations has 1.
        max_oscillation_cycles, max_oscillation_decay: An oscillation is slow if it has fewer cycles
            in the longest record, and a lower log decay over it.
        oscillation_log_ratio: A slow oscillation must lower the log variance by this.
    """

    records: Records
    simulation_variances: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    max_disturbance_ratio: float = 4.0
    disturbance_weight: float = 0.2
    max_oscillation_cycles: float = 8.0
    max_oscillation_decay: float = 4.0
    oscillation_log_ratio: float = 0.2

    def score_fit(self, fit: Fit) -> float:
        bic = fit.deviance + self.penalize_structure(fit.predictor, fit.alignment)
        return bic + self._penalize_slow_modes(fit.predictor) + self._penalize_disturbance(fit)

    def penalize_structure(self, predictor: Predictor, alignment: Alignment) -> float:
        """Return what BIC adds to the deviance.

        One unit for each parameter is replaced by the bias of the estimated variance, which grows
        without bound as the parameters approach the measurements in number. A dead time and a
        steady state at other inputs than the first count as one parameter each. A drift, and any
        feedthrough at all, are improbable and count as one more. Outputs that the model does not
        predict, before a dead time ends, are scored as a random walk.
        """
        structure = predictor.structure
        sample_count = np.count_nonzero(alignment.records.pattern.is_observed)
        count = predictor.count_parameters()
        if count >= sample_count:
            return np.inf
        has_other_level = structure.start.is_steady and structure.start is not Start.FIRST
        choice_count = np.count_nonzero(structure.delays) + has_other_level
        choice_count += structure.has_drift * len(structure.output_delays)
        choice_count += any(structure.feedthrough)
        log_size = np.log(max(sample_count / len(structure.output_delays), 8))
        variance_bias = -sample_count * np.log1p(-count / sample_count)
        unpredicted = self._random_walk_deviances[alignment.rows < 0].sum()
        return (log_size - 1) * count + log_size * choice_count + variance_bias + unpredicted

    def _penalize_slow_modes(self, predictor: Predictor) -> float:
        """Return the penalty for a plant's modes that do not settle within the longest record.

        Few plants have one, but it can fit any smooth residual. A mode that hardly decays counts as
        two more parameters. One with a few cycles must also explain a part of the variance, which a
        slight nonlinearity does not provide.
        """
        if predictor.structure.has_gain:
            return 0.0
        poles, length = predictor.compute_poles(), self.records.lengths.max()
        cycles, remainders = np.angle(poles) * length / (2 * np.pi), np.abs(poles) ** length
        is_oscillation = (
            (cycles > 0.25) & (cycles < self.max_oscillation_cycles) & (np.imag(poles) > 0)
        )
        oscillation_count = np.count_nonzero(
            is_oscillation & (remainders > np.exp(-self.max_oscillation_decay))
        )
        is_marginal = np.abs(poles).max(initial=0) > self.records.decaying_radius * (1 + 1e-7)
        oscillation_penalty = self.oscillation_log_ratio * self.records.outputs.size
        return oscillation_count * oscillation_penalty + is_marginal * 2 * np.log(length)

    @functools.cached_property
    def _random_walk_deviances(self) -> Float[np.ndarray, "samples outputs"]:
        records = self.records
        steps = np.diff(records.regressor_outputs, axis=0, prepend=0)
        is_step = records.is_observed.copy()
        is_step[records.first_rows] = False
        variances = (
            np.sum(is_step * steps**2, axis=0) / np.maximum(is_step.sum(axis=0), 1) + MIN_VARIANCE
        )
        return is_step * (np.log(variances) + steps**2 / variances - 1)

    def _penalize_disturbance(self, fit: Fit) -> float:
        """Return the penalty for a disturbance far larger than a plant of the same order leaves.

        After a few steps, a smooth disturbance can stand in for the response itself.
        """
        reference = self.simulation_variances.get(fit.order)
        if reference is None or not fit.structure.noise_size or not np.isfinite(fit.deviance):
            return 0.0
        ratios = fit.simulation_variances / (self.max_disturbance_ratio * reference)
        return self.disturbance_weight * float(fit.sample_counts @ np.log(np.maximum(ratios, 1)))
