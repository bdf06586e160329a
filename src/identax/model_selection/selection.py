"""The selection of a linear model for measured records, in turns with finding their outliers."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from identax.common.status import Status
from identax.data.imputation import estimate_missing_values
from identax.model_selection.families import FamilyChoice, FamilySelector
from identax.model_selection.outliers import OutlierDetector
from identax.prediction_error.estimator import Estimator, EstimatorOptions
from identax.prediction_error.fit import Fit
from identax.prediction_error.likelihood import Filter
from identax.prediction_error.records import Records

Mask = Bool[np.ndarray, "samples variables"]


class Selection(NamedTuple):
    """The selected model, optimized to convergence.

    Attributes:
        fit: The fit.
        choice: The result of the search, from which `fit` started.
        outlier_mask: The inputs and outputs that were left out.
    """

    fit: Fit
    choice: FamilyChoice
    outlier_mask: Mask


@dataclasses.dataclass(frozen=True)
class ModelSelector:
    """The selection for standardized records, which have the inputs first and NaN in gaps.

    Attributes:
        max_outlier_rounds: The most alternations between fitting and finding outliers.
        restart_log_ratio: If leaving out outliers changes the log variance by more than this, the
            search is repeated from the start.
        recovery_samples: For this many samples, an imputed input may cause a residual spike.
    """

    values: Float[np.ndarray, "samples variables"]
    lengths: tuple[int, ...]
    input_count: int
    families: FamilySelector
    max_outlier_rounds: int = 3
    restart_log_ratio: float = 0.3
    recovery_samples: int = 4
    detector: OutlierDetector = dataclasses.field(default_factory=OutlierDetector)
    estimator_options: EstimatorOptions = dataclasses.field(default_factory=EstimatorOptions)

    def select_model(self, sentinels: Mask, spikes: Mask) -> Selection:
        """Return the best model, given the values that appear invalid before any is fitted."""
        candidates = [self._search_without_outliers(sentinels, sentinels | spikes)]
        if (sentinels | spikes).any() and self._may_be_valid(candidates[0][1]):
            choice = self.families.select_family(self._create_estimator(np.zeros_like(spikes)))
            candidates.append((choice, np.zeros_like(spikes)))
        choice, outlier_mask = min(
            candidates, key=lambda x: x[0].fit.criterion + self.detector.penalty * x[1].sum()
        )

        fit = _finish_fit(choice.replacement or choice.fit, choice.estimator)
        return Selection(fit, choice, outlier_mask)

    def _may_be_valid(self, outlier_mask: Mask) -> bool:
        """Return whether the outliers may be extreme inputs, or the response to an input."""
        if not outlier_mask.any() or outlier_mask[:, : self.input_count].any():
            return bool(outlier_mask.any())
        records = self._build_records(outlier_mask)
        deviations = np.nan_to_num(self.values[:, self.input_count :] - records.regressor_outputs)
        return self.detector.may_be_response(deviations, records.inputs)

    def _search_without_outliers(
        self, sentinels: Mask, outlier_mask: Mask
    ) -> tuple[FamilyChoice, Mask]:
        """Alternate between the search and finding the outliers among its residuals."""
        choice = self.families.select_family(self._create_estimator(outlier_mask))
        for _ in range(self.max_outlier_rounds * self.families.constraints.removes_outliers):
            previous_mask, previous = outlier_mask, choice.fit
            outlier_mask = self._find_outliers(previous, sentinels, previous_mask)
            if np.array_equal(outlier_mask, previous_mask):
                break
            estimator = self._create_estimator(outlier_mask)
            choice = choice._replace(
                fit=estimator.fit_predictor(previous.predictor), estimator=estimator
            )
            if (
                np.abs(np.log(choice.fit.variances / previous.variances)).max()
                > self.restart_log_ratio
            ):
                choice = self.families.select_family(estimator)
        return choice, outlier_mask

    def _find_outliers(self, fit: Fit, sentinels: Mask, previous_mask: Mask) -> Mask:
        """Return the sentinels, and the spikes in the residuals where those are reliable."""
        aligned, restore_rows = fit.alignment.records, fit.alignment.restore_rows
        outputs = np.where(sentinels, np.nan, self.values)[:, self.input_count :]
        residuals = np.where(
            np.isnan(outputs), np.nan, restore_rows(aligned.outputs - fit.simulated)
        )
        is_imputed = np.any(aligned.pattern.input_variances, axis=1)
        is_uncertain = (
            np.convolve(is_imputed, np.ones(self.recovery_samples))[: len(is_imputed)] > 0
        )
        is_unknown = np.isnan(restore_rows(np.where(is_uncertain[:, None], np.nan, fit.simulated)))
        spikes = np.where(
            is_unknown,
            previous_mask[:, self.input_count :],
            self.detector.find_spikes(residuals, outputs),
        )
        is_new = spikes & ~previous_mask[:, self.input_count :]
        if is_new.any():
            inputs = self._build_records(previous_mask).inputs
            patterns = 1.0 * is_new, np.where(is_new, residuals, 0)
            if any(self.detector.may_be_response(pattern, inputs) for pattern in patterns):
                spikes &= ~is_new  # They are errors of the model.
        return sentinels | np.pad(spikes, ((0, 0), (self.input_count, 0)))

    def _build_records(self, outlier_mask: Mask) -> Records:
        values = np.where(outlier_mask, np.nan, self.values)
        estimates, variances = estimate_missing_values(values, self.lengths)
        inputs, outputs = np.hsplit(estimates, [self.input_count])
        return Records(
            inputs=inputs,
            input_variances=variances[:, : self.input_count],
            outputs=np.nan_to_num(self.values[:, self.input_count :]),
            regressor_outputs=outputs,
            is_observed=~np.isnan(values[:, self.input_count :]),
            lengths=np.array(self.lengths),
        )

    def _create_estimator(self, outlier_mask: Mask) -> Estimator:
        return Estimator(
            self._build_records(outlier_mask),
            self.families.constraints.stable,
            self.estimator_options,
        )


def _finish_fit(fit: Fit, estimator: Estimator, exact_variance: float = 1e-10) -> Fit:
    """Optimize a model to convergence. Below `exact_variance`, rounding errors may stall that."""
    predictor = fit.predictor
    section_count = len(predictor.layout.is_coupled)
    if estimator.select_filter(predictor.structure) is Filter.EXACT:
        section_count = max((predictor.order + 1) // 2, 1)  # The cost is cubic in the padded order.
        log_variances = np.log(fit.variances)
        predictor = predictor._replace(
            parameters=predictor.parameters._replace(log_variances=log_variances)
        )
    predictor = predictor.replace_modes(predictor.list_modes(), section_count)
    fit = estimator.fit_to_convergence(predictor, fit.compute_correlation_times().max())
    return fit._replace(status=Status.CONVERGED) if fit.variances.max() < exact_variance else fit
