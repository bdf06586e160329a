"""A descent on the information criterion over orders and structures, for one noise family."""

import dataclasses
import functools
from collections.abc import Callable
from operator import attrgetter

import numpy as np

from identax.lti.modal import Mode
from identax.model_selection.dead_times import ArxOptions, ArxRegression
from identax.model_selection.moves import StructureMoves, select_best
from identax.model_selection.simulation_fit import compute_simulation_improvement
from identax.model_selection.starts import add_real_mode, add_resonant_mode, build_start_from_modes
from identax.model_selection.varx import VarxModel
from identax.prediction_error.fit import Fit
from identax.prediction_error.likelihood import MIN_VARIANCE
from identax.prediction_error.parameters import Predictor
from identax.prediction_error.uncertainty import compute_relative_step_errors


@dataclasses.dataclass
class ModelSearch:
    """The search.

    A flexible disturbance can imitate a smooth response, and then hides it from a model that
    grows by one state at a time. So each order also starts from a fit without a disturbance. Its
    modes must decay within a record, or they would imitate a disturbance in turn.

    Attributes:
        varx: A source of starting points.
        fits: The latest fit of each order that was tried.
        white_fits: The fit of each order with white noise and the most general structure.
    """

    moves: StructureMoves
    varx: VarxModel
    report_progress: Callable[[], object]
    fits: dict[int, Fit] = dataclasses.field(default_factory=dict)
    white_fits: list[Fit] = dataclasses.field(default_factory=list)

    def find_best_fit(self, static_model: Predictor) -> Fit:
        """Select the order with a general structure, and then revise all choices in turn."""
        moves = self.moves
        white_fit = self._select_white_drift(moves.estimator.fit_linear_parameters(static_model))
        self.white_fits, self.fits = [white_fit], {0: moves.update_disturbance(white_fit)}
        return self._revise_choices(
            self._increase_order(self.fits[0]), moves.constraints.order is None
        )

    def reduce_to_determined_order(self, fit: Fit) -> Fit | None:
        """Return a lower order, if weak modes that outlast the record leave the gain undetermined.

        No real plant is linear, and such modes fit the small remainder with arbitrary gains.
        """
        options, error = self.moves.options, compute_relative_step_errors(fit).max()
        if self.moves.constraints.order is not None or not error > options.max_step_error:
            return None
        min_magnitude = self.moves.estimator.records.decaying_radius**options.min_settling_decay
        penalty = options.unsettled_log_ratio * fit.sample_counts.sum()

        def compute_criterion(candidate: Fit) -> float:
            is_unsettled = np.abs(candidate.predictor.compute_poles()) > min_magnitude
            return candidate.criterion + penalty * is_unsettled.sum()

        def simulates_alike(candidate: Fit) -> bool:
            own, other = (x.alignment.restore_rows(x.disturbances) for x in (fit, candidate))
            differences = np.ma.masked_invalid(own - other).std(axis=0)
            return differences.max() < options.max_simulation_difference

        for candidate in (self.fits[order] for order in range(1, fit.order)):
            if compute_criterion(candidate) < compute_criterion(fit) or simulates_alike(candidate):
                candidate = self._revise_choices(candidate, selects_order=False)
                if compute_relative_step_errors(candidate).max() < error / 2:
                    return candidate
        return None

    def _revise_choices(self, fit: Fit, selects_order: bool) -> Fit:
        moves = self.moves
        for _ in range(moves.options.max_rounds):
            delays = fit.structure.delays
            fit = moves.select_delays(moves.select_disturbance(moves.select_start(fit)))
            fit = moves.release_poles(fit)
            self.fits[fit.order] = previous = fit
            if selects_order:
                fit = self._select_nearby_order(fit)
            if fit is previous and fit.structure.delays == delays:
                break
        return fit

    def select_white_fit(self, penalty: float) -> Fit:
        """Return the white-noise fit that simulates best, with `penalty` for each parameter."""
        options, fits = self.moves.options, self.white_fits
        if self.moves.constraints.order is not None:
            return fits[-1]
        best, order = fits[0], 1
        while order < len(fits) or (
            order <= best.order + options.max_orders_without_improvement
            and self._can_add_state(fits[-1], best.order)
        ):
            if order == len(fits):
                fits.append(self._add_white_state(fits[-1]))
            if compute_simulation_improvement(
                best, fits[order], penalty
            ) > 0 and self._is_worth_order(best, fits[order]):
                best = fits[order]
            order += 1
        return best

    def _is_worth_order(self, old: Fit, new: Fit) -> bool:
        """Return whether states beyond the smallest program lower the variance noticeably.

        On a long record of a real plant, each further state is significant and changes little.
        """
        options = self.moves.options
        extra_states = new.order - max(
            old.order, 2 * options.min_section_count - options.max_orders_without_improvement
        )
        return (
            extra_states <= 0
            or np.log(old.variances / new.variances).mean()
            > options.min_log_ratio_per_state * extra_states
        )

    def _increase_order(self, fit: Fit) -> Fit:
        """Add states until the given order is reached, or the fits stop improving."""
        best, options, order = fit, self.moves.options, self.moves.constraints.order
        if order is not None:
            while fit.order < order:
                fit = self._add_state(fit)
            return fit
        max_extra_orders = options.max_orders_without_improvement
        if not self._has_room(fit, 1, options.short_record_fraction):
            max_extra_orders *= 2
        last_useful_order = fit.order
        while fit.order < last_useful_order + max_extra_orders and self._can_add_state(
            fit, last_useful_order
        ):
            fit = self._add_state(fit)
            best = select_best(best, fit) if self._is_worth_order(best, fit) else best
            previous, current = self.white_fits[fit.order - 1 : fit.order + 1]
            log_ratio = np.log(previous.variances / current.variances).mean()
            # A disturbance can hide a resonance or two, which the ARX model still predicts.
            gap = np.log(best.variances).mean() - self.varx.log_prediction_error
            may_hide_modes = min(log_ratio, gap) > options.min_hidden_log_ratio
            if best is fit or log_ratio > options.max_start_log_ratio or may_hide_modes:
                last_useful_order = fit.order
        return best

    def _can_add_state(self, fit: Fit, best_order: int) -> bool:
        """Return whether to try the next order. A larger program is only for a likely one."""
        if self.moves.count_sections(fit.order + 1) > self.moves.count_sections(best_order + 1):
            return False
        options, is_exact = self.moves.options, fit.variances.max() < 2 * MIN_VARIANCE
        has_room = self._has_room(fit, fit.order + 1, options.max_parameter_fraction)
        return has_room and not is_exact and fit.order < options.max_order

    def _has_room(self, fit: Fit, order: int, fraction: float) -> bool:
        """Return whether `order` takes at most `fraction` parameters for each measured output."""
        structure = dataclasses.replace(fit.structure, noise_size=0, has_drift=False)
        count = structure.count_parameters(order, len(self.moves.estimator.records.lengths))
        return count <= fraction * fit.sample_counts.sum()

    def _add_state(self, previous: Fit) -> Fit:
        """Return the better fit from the white-noise fit, and from `previous` with a new mode."""
        moves, order = self.moves, previous.order + 1
        if order == len(self.white_fits):
            self.white_fits.append(self._add_white_state(self.white_fits[-1]))
            if not moves.constraints.has_feedback:  # Then that error would be the controller's.
                moves.estimator.criterion.simulation_variances[order] = self.white_fits[
                    -1
                ].simulation_variances
            self.report_progress()
        white_fit, fit = self.white_fits[order], self.fits.get(order)
        if previous is self.white_fits[order - 1]:
            self.fits[order] = fit or moves.release_poles(moves.update_disturbance(white_fit))
            return self.fits[order]
        extended = add_real_mode(previous, moves.count_sections(order))
        if fit is None:
            start, criterion = moves.propose_disturbance(white_fit)
            start = start.replace_radius(previous.predictor.radius)
            if criterion > previous.criterion:
                start, extended = extended, start
            fit = moves.estimator.fit_predictor(start)
        self.fits[order] = moves.release_poles(moves.try_start(fit, extended))
        return self.fits[order]

    def _add_white_state(self, previous: Fit) -> Fit:
        """Return the best fit from a lower order with a new mode, or from the ARX model's modes."""
        moves, estimator, order = self.moves, self.moves.estimator, previous.order + 1
        moves = dataclasses.replace(
            moves, correlation_time=previous.compute_correlation_times().min() ** 0.5
        )
        starts = [add_real_mode(previous, moves.count_sections(order))]
        modes = self.varx.realize_modes(order, previous.structure.has_gain)
        if modes is not None:
            starts.append(
                build_start_from_modes(previous.predictor, modes, moves.count_sections(order))
            )
        if order > 1:
            resonant = add_resonant_mode(self.white_fits[order - 2], moves.count_sections(order))
            starts += [resonant] if resonant else []
        guesses = sorted(map(estimator.fit_linear_parameters, starts), key=attrgetter("criterion"))
        fit = moves.fit_predictor(guesses[0].predictor)
        for guess in guesses[1:2]:
            if order == 1:  # For a smooth input, the better guess may be a local optimum.
                fit = select_best(fit, moves.fit_predictor(guess.predictor))
            else:
                fit = moves.try_guess(fit, guess)
        return self._select_white_drift(moves.shift_delays(fit, -1))

    def _select_white_drift(self, fit: Fit) -> Fit:
        moves, has_drift = self.moves, fit.structure.has_drift
        if not moves.constraints.allows_drift or not self._has_room(
            fit, 1, 2 * moves.options.short_record_fraction
        ):
            return fit
        margin = moves.options.min_drift_log_ratio * fit.sample_counts.sum()
        start = fit.predictor.replace_structure(has_drift=not has_drift)
        other = moves.estimator.fit_predictor(
            start, fit.criterion + (margin if has_drift else -margin)
        )
        without_drift, with_drift = (other, fit) if has_drift else (fit, other)
        return (
            with_drift if with_drift.criterion < without_drift.criterion - margin else without_drift
        )

    def _select_nearby_order(self, fit: Fit) -> Fit:
        """Try the neighboring orders with the structure of `fit`, each at its best dead times."""
        best, moves = fit, self.moves
        while best.order and (lower := self._reduce_order(best)).criterion < best.criterion:
            best = lower
        best = self._replace_fast_modes_by_delays(best)
        if best is fit and self._can_add_state(fit, fit.order):
            higher = moves.shift_delays(self._add_state(fit), -1)
            if higher.criterion < fit.criterion and self._is_worth_order(fit, higher):
                best = self._increase_order(higher)
        return best

    def _replace_fast_modes_by_delays(self, fit: Fit, max_mode_count: int = 2) -> Fit:
        """Try the slowest modes alone, since a missed dead time takes many fast ones."""
        moves, modes, best = self.moves, _sort_modes(fit.predictor.list_modes()), fit
        if moves.constraints.delays is not None or fit.order < 2:
            return fit
        if fit.order > 2 and not fit.structure.has_gain and self._first_order_fit is not None:
            best = select_best(best, self._first_order_fit)
        for mode_count in range(1, min(len(modes), max_mode_count + 1)):
            start = fit.predictor.replace_modes(modes[-mode_count:], moves.count_sections(0))
            lower = moves.fit_predictor(moves.estimator.fit_linear_parameters(start).predictor)
            delayed = moves.shift_delays(lower, 1, moves_feedthrough=True)
            if delayed is not lower:
                best = select_best(
                    best, moves.update_disturbance(moves.fit_predictor(delayed.predictor))
                )
        return best

    @functools.cached_property
    def _first_order_fit(self) -> Fit | None:
        """A lag with the best of all dead times. Under a periodic input, most are local optima."""
        moves, static_model = self.moves, self.white_fits[0].predictor
        if not moves.constraints.has_inputs:
            return None
        delays = ArxRegression(moves.estimator.records, ArxOptions()).scan_input_delays()
        if not any(delays):
            return None
        static_model = static_model.replace_structure(
            delays=delays + (0,) * len(static_model.structure.output_delays),
            feedthrough=moves.constraints.find_allowed_feedthrough(delays),
        )
        start = add_real_mode(
            moves.estimator.fit_linear_parameters(static_model), moves.count_sections(1)
        )
        fit = moves.fit_predictor(moves.estimator.fit_linear_parameters(start).predictor)
        fit = moves.select_delays(moves.select_start(fit))
        return moves.select_disturbance(moves.select_start(fit))

    def _reduce_order(self, fit: Fit) -> Fit:
        """Return the best fit from the lower orders' modes, or without the slowest mode."""
        moves, predictor = self.moves, fit.predictor
        orders = range(max(fit.order - moves.options.max_order_reduction, 0), fit.order)
        mode_sets = [self.fits[order].predictor.list_modes() for order in reversed(orders)]
        modes = _sort_modes(predictor.list_modes())
        guesses = []
        for subset in [*mode_sets, *[modes[:-1]] * (len(modes) > 1)]:
            start = predictor.replace_modes(
                subset, moves.count_sections(sum(len(mode.A) for mode in subset))
            )
            if not subset:
                feedthrough = moves.constraints.find_allowed_feedthrough(fit.structure.input_delays)
                start = start.replace_structure(feedthrough=feedthrough)
            guesses.append(moves.estimator.fit_linear_parameters(start))
        if len(modes) > 1 and moves.constraints.allows_drift and not fit.structure.has_drift:
            # The slowest mode may stand for a drift.
            start = guesses[-1].predictor.replace_structure(has_drift=True)
            guesses.append(moves.estimator.fit_linear_parameters(start))
        # The next lower order may need longer dead times, which its guess does not show.
        lower, best_guess = moves.fit_predictor(guesses[0].predictor), select_best(*guesses)
        lower = moves.shift_delays(moves.update_disturbance(lower), 1, moves_feedthrough=True)
        if best_guess is not guesses[0]:
            lower = select_best(
                lower, moves.update_disturbance(moves.fit_predictor(best_guess.predictor))
            )
        return lower


def _sort_modes(modes: list[Mode]) -> list[Mode]:
    """Return the modes from the fastest to the slowest."""
    return sorted(modes, key=lambda mode: abs(np.linalg.det(mode.A)) ** (1 / len(mode.A)))
