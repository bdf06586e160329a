"""Changes of a fit's structure at a fixed order. Each is kept if it lowers the criterion."""

import dataclasses
import math
from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from identax.model_selection.options import Constraints, SearchOptions
from identax.model_selection.starts import propose_disturbance
from identax.prediction_error.estimator import Estimator
from identax.prediction_error.fit import Fit
from identax.prediction_error.parameters import MAX_NOISE_ORDER, Predictor
from identax.prediction_error.plant import build_plant_matrices
from identax.prediction_error.structure import MAX_DELAY, Structure


def select_best(*fits: Fit) -> Fit:
    """Return the first fit of the lowest criterion."""
    return min(fits, key=attrgetter("criterion"))


@dataclasses.dataclass(frozen=True)
class StructureMoves:
    """Each method returns a better fit, or else its argument itself."""

    estimator: Estimator
    constraints: Constraints
    options: SearchOptions
    correlation_time: float = 1.0

    def count_sections(self, order: int) -> int:
        """Return the sections of the smallest program that holds `order`, and any given order."""
        count = self.options.min_section_count
        while 2 * count < max(order, self.constraints.order or 0):
            count = math.ceil(self.options.section_growth * count)
        return count

    def fit_predictor(self, start: Predictor, max_criterion: float = np.inf) -> Fit:
        return self.estimator.fit_predictor(start, max_criterion, self.correlation_time)

    def try_start(self, fit: Fit, start: Predictor) -> Fit:
        """Return the fit from `start` if it is better by more than the optimizer's tolerance."""
        max_criterion = fit.criterion - self.estimator.options.tolerance * self.correlation_time
        other = self.fit_predictor(start, max_criterion)
        return other if other.criterion < max_criterion else fit

    def propose_disturbance(self, fit: Fit) -> tuple[Predictor, float]:
        """Return a start with the best disturbance for the residuals, and its likely criterion."""
        if not self._allows_disturbance(fit) or not np.isfinite(fit.criterion):
            return fit.predictor, fit.criterion
        return propose_disturbance(fit, self.estimator)

    def try_guess(self, fit: Fit, guess: Fit) -> Fit:
        """Optimize a fit of the linear parameters alone, unless it is far worse than `fit`."""
        margin = self.options.max_start_log_ratio * fit.sample_counts.sum()
        return (
            self.try_start(fit, guess.predictor)
            if guess.criterion < fit.criterion + margin
            else fit
        )

    def release_poles(self, fit: Fit, tolerance: float = 1e-7) -> Fit:
        """Allow integrators and undamped modes, if a pole is at the bound that excludes them."""
        predictor, radius = fit.predictor, self.estimator.max_radius
        distance = predictor.radius - np.abs(predictor.compute_poles()).max(initial=0)
        if predictor.radius == radius or distance > tolerance:
            return fit
        return select_best(fit, self.fit_predictor(predictor.replace_radius(radius)))

    def select_start(self, fit: Fit) -> Fit:
        """Choose what is assumed about the time before each record."""
        guesses = [
            self.estimator.fit_linear_parameters(fit.predictor.replace_structure(start=start))
            for start in self.constraints.list_starts(fit.structure, self.estimator.records)
            if start is not fit.structure.start
        ]
        for guess in sorted(guesses, key=attrgetter("criterion"))[:2]:
            fit = self.try_guess(fit, guess)
        return fit

    def update_disturbance(self, fit: Fit) -> Fit:
        """Replace the disturbance if the residuals suggest a better one."""
        start, criterion = self.propose_disturbance(fit)
        is_promising = criterion < fit.criterion - self.estimator.options.tolerance
        return select_best(fit, self.estimator.fit_predictor(start)) if is_promising else fit

    def select_disturbance(self, fit: Fit) -> Fit:
        """Choose the baselines, the drift and the size of the disturbance."""
        if len(self.estimator.records.lengths) > 1:
            fit = self.try_start(
                fit, fit.predictor.replace_structure(has_baselines=not fit.structure.has_baselines)
            )
        fit = self._toggle_drift(self.update_disturbance(fit))
        noise_size = fit.structure.noise_size
        if noise_size > 1:  # Poles and zeros that cancel cannot be removed one at a time.
            fit = self.try_start(fit, fit.predictor.replace_structure(noise_size=0))
        for direction in (-1, 1) * self._allows_disturbance(fit):
            initial = fit
            while 0 <= (size := fit.structure.noise_size + direction) <= 2 * MAX_NOISE_ORDER:
                previous, fit = (
                    fit,
                    self.try_start(fit, fit.predictor.replace_structure(noise_size=size)),
                )
                if fit is previous:
                    break
            if fit is not initial:
                break
        return fit if fit.structure.noise_size == noise_size else self._toggle_drift(fit)

    def _toggle_drift(self, fit: Fit) -> Fit:
        start = fit.predictor.replace_structure(has_drift=not fit.structure.has_drift)
        return self.try_start(fit, start) if self.constraints.allows_drift else fit

    def select_delays(self, fit: Fit) -> Fit:
        """Adjust the dead times, and add or remove each input's feedthrough."""
        initial = fit
        fit = self.shift_delays(fit, -1)
        if fit is initial:
            fit = self.shift_delays(fit, 1)
        for column in range(fit.structure.input_count):
            # Without feedthrough, a dead time is a special case of the next longer one with it.
            had_feedthrough, delay = fit.structure.feedthrough[column], fit.structure.delays[column]
            delays = (delay, delay - 1) if had_feedthrough else (delay, delay + 1)
            fit = self._try_delays(fit, column, delays, not had_feedthrough)
            if had_feedthrough and fit.structure.feedthrough[column]:
                fit = self._replace_feedthrough_by_delay(fit, column)
        # The same holds for the dead time of an output.
        structure, input_count = fit.structure, fit.structure.input_count
        output_delays = tuple(max(delay - 1, 0) for delay in structure.output_delays)
        start = fit.predictor.replace_structure(
            delays=structure.input_delays + output_delays, feedthrough=(False,) * input_count
        )
        is_candidate = any(structure.output_delays) and any(structure.feedthrough)
        return (
            self.try_start(fit, start)
            if is_candidate and self._is_allowed(start.structure, fit.order)
            else fit
        )

    def shift_delays(self, fit: Fit, direction: int, moves_feedthrough: bool = False) -> Fit:
        """Move each dead time in one direction while the criterion improves, by doubling steps.

        An input with an immediate feedthrough gets a dead time only with `moves_feedthrough`.
        """
        for column, delay in enumerate(fit.structure.delays):
            is_input = column < fit.structure.input_count
            may_start = is_input and (moves_feedthrough or not fit.structure.feedthrough[column])
            if not delay and not may_start:
                continue
            if direction < 0 and delay > self.options.max_local_delay:
                fit = self._try_delays(fit, column, [0])
            step = 1
            while step:
                delay = max(fit.structure.delays[column] + direction * step, 0)
                previous, fit = fit, self._try_delays(fit, column, [delay])
                step = step // 4 or int(step == 2) if fit is previous else 2 * step
        return fit

    def _replace_feedthrough_by_delay(self, fit: Fit, column: int) -> Fit:
        """Try a dead time that lasts until the step response changes its sign.

        After a noisy step or a ramp, a feedthrough of the opposite sign imitates one.
        """
        A, B, C, D, *_ = map(np.asarray, build_plant_matrices(fit.predictor))
        feedthrough, state = D[:, column], np.zeros(len(A))
        for extra_delay in range(MAX_DELAY):
            state = A @ state + B[:, column]
            if feedthrough @ (C @ state + feedthrough) < 0:
                delay = fit.structure.delays[column] + extra_delay
                other = self._try_delays(fit, column, [delay, delay + 1], has_feedthrough=False)
                return fit if other is fit else self.shift_delays(other, 1)
        return fit

    def _try_delays(
        self, fit: Fit, column: int, delays: Iterable[int], has_feedthrough: bool | None = None
    ) -> Fit:
        predictor = fit.predictor
        for delay in delays:
            all_delays, feedthrough = list(fit.structure.delays), list(fit.structure.feedthrough)
            all_delays[column] = delay
            if has_feedthrough is not None:
                feedthrough[column] = has_feedthrough
            start = predictor.replace_structure(
                delays=tuple(all_delays), feedthrough=tuple(feedthrough)
            )
            if start.structure != fit.structure and self._is_allowed(start.structure, fit.order):
                fit = self.try_start(fit, start)
        return fit

    def _allows_disturbance(self, fit: Fit) -> bool:
        """Return False where the noise's dynamics are those of the model itself."""
        return self.constraints.has_inputs and not fit.structure.has_gain

    def _is_allowed(self, structure: Structure, order: int) -> bool:
        max_delay = min(MAX_DELAY, self.estimator.records.lengths.max() // 2)
        is_in_range = (
            min(structure.delays) >= 0 and structure.compute_total_delays().max() <= max_delay
        )
        # A model without states keeps its gains, so that their bands show what is undetermined.
        has_gains = order > 0 or all(structure.feedthrough)
        return is_in_range and has_gains and self.constraints.allows_structure(structure)
