"""Fits of any structure to one set of records."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from identax.common.status import Status
from identax.lti.arma import compute_state_variances
from identax.prediction_error.criterion import Criterion
from identax.prediction_error.fit import Fit
from identax.prediction_error.jacobian import ErrorModel
from identax.prediction_error.likelihood import (
    MIN_VARIANCE,
    Filter,
    RunSettings,
    maximize_likelihood,
)
from identax.prediction_error.parameters import Dimensions, Predictor, pack_parameters
from identax.prediction_error.records import Alignment, Records, align_records
from identax.prediction_error.structure import Structure


@dataclasses.dataclass(frozen=True)
class EstimatorOptions:
    """Settings of the fits. Tolerances are changes of the deviance.

    Attributes:
        tolerance: That of a fit that is only compared with others.
        step_budget, step_limits: Its most steps times measured outputs, and the range of steps.
        relative_tolerance: The lowest such tolerance, for each measured output.
        final_max_steps, final_tolerance, final_stagnation: Those of the selected fit.
        initial_damping: It is small since the starts are close, and slow modes nearly dependent.
        max_steady_gap_fraction: With fewer missing outputs, and none in a longer run than
            `max_steady_gap_length`, the steady-state filter stands for the time-varying one.
        min_stable_decay: With `stable`, the smallest log decay of a mode over the longest record.
        min_decay: The smallest such decay otherwise, which only keeps a pole from being exactly 1.
    """

    step_limits: tuple[int, int] = (8, 40)
    tolerance: float = 0.5
    step_budget: int = 12_000
    relative_tolerance: float = 1e-3
    final_max_steps: int = 200
    final_tolerance: float = 1e-4
    final_stagnation: float = 0.01
    initial_damping: float = 1e-7
    max_steady_gap_fraction: float = 0.03
    max_steady_gap_length: int = 8
    min_stable_decay: float = 1e-3
    min_decay: float = 1e-8


class Estimator:
    """Standardized records to which models are fitted."""

    def __init__(self, records: Records, stable: bool, options: EstimatorOptions) -> None:
        self.records, self.stable, self.options = records, stable, options
        self.criterion = Criterion(records)
        self._alignments: dict[tuple, Alignment] = {}
        is_missing = ~records.is_observed
        gap_sums = np.cumsum(is_missing, axis=0)
        run_length = options.max_steady_gap_length + 1
        has_long_gap = np.any(gap_sums[run_length:] - gap_sums[:-run_length] == run_length)
        has_many_gaps = is_missing.mean(axis=0).max() > options.max_steady_gap_fraction
        self._search_filter = Filter.DISTURBANCE if has_long_gap or has_many_gaps else Filter.STEADY

    @property
    def max_radius(self) -> float:
        """The largest magnitude of a predictor's pole."""
        options = self.options
        return self.records.decaying_radius ** (
            options.min_stable_decay if self.stable else options.min_decay
        )

    def get_alignment(self, structure: Structure) -> Alignment:
        key = structure.delays, structure.start, structure.has_gain
        if key not in self._alignments:
            if len(self._alignments) > 8:
                del self._alignments[next(iter(self._alignments))]
            self._alignments[key] = align_records(self.records, structure)
        return self._alignments[key]

    def select_filter(self, structure: Structure) -> Filter:
        """Return the filter of the final fit. It is exact where an estimate drives the plant."""
        has_filled_outputs = structure.has_gain and self._search_filter is not Filter.STEADY
        is_uncertain = has_filled_outputs or self.records.input_variances.any()
        return Filter.EXACT if is_uncertain else self._search_filter

    def build_error_model(
        self, predictor: Predictor, perturbation: np.ndarray | None = None
    ) -> ErrorModel:
        records = self.get_alignment(predictor.structure).records
        perturbation = np.zeros(records.outputs.shape) if perturbation is None else perturbation
        is_coupled, radius = predictor.layout.is_coupled, float(predictor.radius)
        state_variances = self._compute_state_variances(predictor)
        return ErrorModel(records, is_coupled, radius, perturbation, state_variances)

    def _compute_state_variances(self, predictor: Predictor) -> Float[np.ndarray, " outputs"]:
        noise = np.asarray(predictor.parameters.noise)
        if not predictor.structure.noise_size:
            return np.ones(noise.shape[-1])
        return compute_state_variances(noise, int(self.records.lengths.max()))

    def fit_predictor(
        self, start: Predictor, max_criterion: float = np.inf, correlation_time: float = 1.0
    ) -> Fit:
        """Optimize far enough to compare the model with others, or to miss `max_criterion`.

        Colored residuals inflate changes of the deviance by their `correlation_time`.
        """
        options, penalty = self.options, self.compute_penalty(start)
        size = self.records.outputs.size
        max_steps = int(np.clip(options.step_budget / size, *options.step_limits))
        tolerance = max(options.tolerance * correlation_time, options.relative_tolerance * size)
        max_deviance = max_criterion - penalty if np.isfinite(penalty) else -np.inf
        settings = RunSettings(
            max_steps,
            tolerance,
            tolerance,
            float(max_deviance),
            options.initial_damping,
            self.stable,
        )
        return self._run_optimizer(start, settings, self._search_filter)

    def fit_linear_parameters(self, start: Predictor) -> Fit:
        """Solve for the parameters in which the errors are linear, by one undamped step."""
        settings = RunSettings(1, 0.0, 0.0, np.inf, 1e-12, self.stable)
        return self._run_optimizer(
            start, settings, self._search_filter, ("reflections", "C", "noise")
        )

    def fit_to_convergence(
        self, start: Predictor, correlation_time: float, perturbation: np.ndarray | None = None
    ) -> Fit:
        """Optimize the selected model. `perturbation` is added to its residuals."""
        kind, options = self.select_filter(start.structure), self.options
        settings = RunSettings(
            options.final_max_steps,
            options.final_tolerance,
            options.final_stagnation * correlation_time,
            np.inf,
            options.initial_damping,
            self.stable,
        )
        return self._run_optimizer(start, settings, kind, perturbation=perturbation)

    def compute_penalty(self, predictor: Predictor) -> float:
        """Return the least that the criterion adds to the deviance of this structure."""
        return self.criterion.penalize_structure(predictor, self.get_alignment(predictor.structure))

    def _run_optimizer(
        self,
        start: Predictor,
        settings: RunSettings,
        kind: Filter,
        fixed_fields: Sequence[str] = (),
        perturbation: np.ndarray | None = None,
    ) -> Fit:
        alignment, sizes = (
            self.get_alignment(start.structure),
            Dimensions.from_parameters(start.parameters),
        )
        mask = start.find_used_parameters()
        mask.log_variances[:] = kind is Filter.EXACT
        vector = np.where(pack_parameters(mask), pack_parameters(start.parameters), 0)
        mask.log_variances[:] &= self.records.input_variances.any()
        for name in (*fixed_fields, *["C"] * (sizes.output_count == 1)):
            getattr(mask, name)[:] = False
        start = start._replace(parameters=sizes.unpack_vector(vector))
        model = self.build_error_model(start, perturbation)
        # Python's scalars and NumPy's would compile different programs.
        settings = RunSettings(*map(np.asarray, settings))
        maximum = maximize_likelihood(vector, pack_parameters(mask), model, settings, sizes, kind)
        vector, deviance, factor, residuals, simulated, innovations, status = map(
            np.asarray, maximum
        )
        predictor = start._replace(parameters=sizes.unpack_vector(vector))
        if np.isfinite(deviance):
            # The run holds the prior of the disturbance's initial state fixed.
            counts = np.sum(alignment.records.pattern.is_observed, axis=0)
            squares = np.sum(residuals**2, axis=0) + MIN_VARIANCE * np.maximum(counts, 1)
            state_squares = np.sum(predictor.parameters.noise_states**2, axis=(0, 1))
            final = squares + state_squares / self._compute_state_variances(predictor)
            initial = squares + state_squares / model.state_variances
            deviance = deviance + counts @ np.log(final / initial)
        deviance = float(deviance) if np.isfinite(deviance) else np.inf
        fit = Fit(
            predictor=predictor,
            alignment=alignment,
            deviance=deviance,
            criterion=np.nan,
            status=Status(int(status)),
            information_factor=factor,
            residuals=residuals,
            simulated=simulated,
            innovations=innovations,
        )
        return fit._replace(criterion=self.criterion.score_fit(fit))
