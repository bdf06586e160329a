"""The choice of a noise family for records without outliers, and the search within each."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from identax.data.records import compute_sample_indices
from identax.model_selection.dead_times import ArxOptions, ArxRegression
from identax.model_selection.moves import StructureMoves
from identax.model_selection.options import Constraints, SearchOptions
from identax.model_selection.search import ModelSearch
from identax.model_selection.simulation_fit import compute_simulation_improvement
from identax.model_selection.varx import VarxModel, VarxOptions
from identax.prediction_error.estimator import Estimator
from identax.prediction_error.fit import Fit
from identax.prediction_error.parameters import Predictor
from identax.prediction_error.records import Records
from identax.prediction_error.structure import Start, Structure
from identax.prediction_error.uncertainty import compute_relative_step_errors


class FamilyChoice(NamedTuple):
    """The best model of all families.

    Attributes:
        fit: The fit of the lowest criterion.
        replacement: The fit to return instead: one without a disturbance, if that was requested, or
            one of a lower order. The uncertainty of `fit` still determines the warnings.
        has_feedback: Whether the outputs affect the inputs.
        misfits: The root mean square error of the white-noise fit of each order that was tried.
    """

    fit: Fit
    estimator: Estimator
    replacement: Fit | None
    has_feedback: bool
    misfits: dict[int, float]


@dataclasses.dataclass(frozen=True)
class FamilySelector:
    """Searches the models without a gain K, and those with one if they may be better.

    Attributes:
        min_log_error_gap: Models with a gain are searched if the ARX model's log prediction error
            is lower by this than that of the best one without.
        min_feedback_gap: The same under feedback, where a wrong noise model biases the plant.
        decisive_log_error_gap: With a gap this large, the models without a gain have failed, and
            neither their order nor their simulation error counts.
        max_relative_step_error: They are also searched if a step response has a higher standard
            error, as when a stable model imitates an unstable plant.
        open_loop_log_ratio: Without feedback, a model with a gain must lower the log variance by
            this, since only the others keep a wrong noise model from biasing the plant.
        free_start_log_ratio: In quietly starting records, each free initial state must lower the
            log variance by this. Several can imitate a slight nonlinearity.
        min_simulation_improvement: The decrease of the simulation error's BIC for which an
            output-error fit takes another order than the likelihood's.
    """

    constraints: Constraints
    report_progress: Callable[[], object]
    min_log_error_gap: float = 0.1
    min_feedback_gap: float = 0.02
    decisive_log_error_gap: float = 1.5
    max_relative_step_error: float = 0.25
    open_loop_log_ratio: float = 0.04
    free_start_log_ratio: float = 0.05
    min_simulation_improvement: float = 20.0
    search_options: SearchOptions = dataclasses.field(default_factory=SearchOptions)
    varx_options: VarxOptions = dataclasses.field(default_factory=VarxOptions)
    arx_options: ArxOptions = dataclasses.field(default_factory=ArxOptions)

    def select_family(self, estimator: Estimator) -> FamilyChoice:
        records = estimator.records
        input_count, output_count = records.inputs.shape[1], records.outputs.shape[1]
        undelayed = Structure((0,) * (input_count + output_count), (True,) * input_count)
        varx = self._fit_varx(records, undelayed)
        constraints = self._detect_feedback(records, varx, undelayed)
        structure = self._build_initial_structure(records, constraints)
        if any(structure.delays) or not all(structure.feedthrough):
            varx = self._fit_varx(records, structure)
        moves = StructureMoves(estimator, constraints, self.search_options)
        if constraints.noise == "innovations":
            return self._search_with_gain(moves, varx, structure)

        choice, search = self._search_starts(moves, varx, structure)
        fit = choice.fit
        if constraints.noise == "output_error":
            return choice._replace(replacement=self._select_simulation_fit(fit, search))
        gap, margin = np.log(fit.variances).mean() - varx.log_prediction_error, 0.0
        if constraints.order is not None and input_count and not constraints.has_feedback:
            gap = 0.0  # It may come from too low an order, where a gain would distort the plant.
        if input_count and gap < self.decisive_log_error_gap and not varx.has_unstable_plant():
            is_determined = compute_relative_step_errors(fit).max() < self.max_relative_step_error
            min_gap = self.min_feedback_gap if constraints.has_feedback else self.min_log_error_gap
            if not fit.structure.noise_size or (is_determined and gap < min_gap):
                return choice._replace(replacement=search.reduce_to_determined_order(fit))
            # The shared modes of the noise replace those of the disturbance.
            max_order = fit.order + fit.structure.noise_orders[0] * constraints.has_feedback
            options = dataclasses.replace(moves.options, max_order=max_order)
            moves = dataclasses.replace(moves, options=options)
            if not constraints.has_feedback:
                margin = self.open_loop_log_ratio * fit.sample_counts.sum()
        with_gain = self._search_with_gain(moves, varx, fit.structure)
        criteria = [self._compute_criterion(x.fit, records) for x in (with_gain, choice)]
        if criteria[0] + margin < criteria[1]:
            return with_gain
        return choice._replace(replacement=search.reduce_to_determined_order(fit))

    def _detect_feedback(
        self, records: Records, varx: VarxModel, undelayed: Structure
    ) -> Constraints:
        """Return the constraints, with what the regression shows of feedback.

        A controller opposes the plant's response, so a simultaneous correlation of the other sign
        is a feedthrough. That is common, since noise in measured inputs also appears as feedback.
        """
        is_complete = records.is_observed.all(axis=1) & ~records.input_variances.any(axis=1)
        if not varx.detect_feedback(np.asarray(is_complete)):
            return self.constraints
        strictly_proper = dataclasses.replace(undelayed, feedthrough=(False,) * varx.input_count)
        feedthrough = varx.coefficients[:, 0, : varx.input_count]
        is_controlled = self._fit_varx(records, strictly_proper).opposes_response(feedthrough)
        controlled_inputs = frozenset(np.flatnonzero(is_controlled).tolist())
        return dataclasses.replace(
            self.constraints, has_feedback=True, controlled_inputs=controlled_inputs
        )

    def _search_starts(
        self, moves: StructureMoves, varx: VarxModel, structure: Structure
    ) -> tuple[FamilyChoice, ModelSearch]:
        """Search from a free initial state, and also from each plausible steady one.

        With a free state, slow modes can take forms from which no steady fit is reached.
        """
        constraints, records = moves.constraints, moves.estimator.records
        results = [self._search_family(moves, varx, structure)]
        found = results[0][0].fit.structure
        is_open = not found.start.is_steady or constraints.initial_state == "steady"
        if is_open and constraints.has_inputs and _starts_quietly(records):
            delays = tuple(map(min, structure.delays, found.delays))
            feedthrough = constraints.find_allowed_feedthrough(delays[: found.input_count])
            structure = dataclasses.replace(structure, delays=delays, feedthrough=feedthrough)
            starts = [Start.FIRST] + [Start.LOWEST] * _starts_at_extreme(records)
            for start in filter(starts.__contains__, constraints.list_starts(structure, records)):
                fixed = dataclasses.replace(constraints, start=start, may_drift=found.has_drift)
                fixed_moves = dataclasses.replace(moves, constraints=fixed)
                results.append(self._search_family(fixed_moves, varx, structure))
        return min(results, key=lambda x: self._compute_criterion(x[0].fit, records))

    def _compute_criterion(self, fit: Fit, records: Records) -> float:
        """Add a prior against a free state, which starts quietly only by coincidence."""
        is_coincidence = not fit.structure.start.is_steady and _starts_quietly(records)
        log_ratio = is_coincidence * fit.order * self.free_start_log_ratio
        return fit.criterion + log_ratio * fit.sample_counts.sum()

    def _search_family(
        self, moves: StructureMoves, varx: VarxModel, structure: Structure
    ) -> tuple[FamilyChoice, ModelSearch]:
        """Return the best model of a family, and the finished search."""
        constraints, records = moves.constraints, moves.estimator.records
        starts = constraints.list_starts(structure, records)
        # With a free state, a smooth input leaves the poles nearly undetermined in the first fits.
        start = Start.FIRST if Start.FIRST in starts and _has_steady_prefix(records) else starts[0]
        structure = dataclasses.replace(structure, start=start)
        radius = moves.estimator.max_radius if structure.has_gain else records.decaying_radius
        search = ModelSearch(moves, varx, self.report_progress)
        record_count, section_count = len(records.lengths), moves.count_sections(0)
        fit = search.find_best_fit(
            Predictor.create_static(structure, record_count, radius, section_count)
        )
        misfits = {each.order: each.misfit for each in search.white_fits}
        return FamilyChoice(fit, moves.estimator, None, constraints.has_feedback, misfits), search

    def _search_with_gain(
        self, moves: StructureMoves, varx: VarxModel, structure: Structure
    ) -> FamilyChoice:
        """Search the innovations forms. The past outputs drive them, so their gaps need values."""
        estimator, records = moves.estimator, moves.estimator.records
        predicted = varx.predict_gaps(records.is_observed) + records.regressor_outputs.mean(axis=0)
        records = records._replace(
            regressor_outputs=np.where(records.is_observed, records.outputs, predicted)
        )
        moves = dataclasses.replace(
            moves, estimator=Estimator(records, estimator.stable, estimator.options)
        )
        structure = Structure(
            delays=structure.input_delays + (0,) * len(structure.output_delays),
            feedthrough=moves.constraints.find_allowed_feedthrough(structure.input_delays),
            has_gain=True,
            has_baselines=len(records.lengths) > 1,
        )
        return self._search_family(moves, varx, structure)[0]

    def _select_simulation_fit(self, fit: Fit, search: ModelSearch) -> Fit:
        """Return `fit` without its disturbance, unless another order simulates far better."""
        default = search.moves.fit_predictor(fit.predictor.replace_structure(noise_size=0))
        penalty = np.log(fit.sample_counts.max())
        candidates = search.white_fits[search.moves.constraints.order or 0 :]
        improvement = max(compute_simulation_improvement(default, x, penalty) for x in candidates)
        is_better = improvement > self.min_simulation_improvement
        return search.select_white_fit(penalty) if is_better else default

    def _build_initial_structure(self, records: Records, constraints: Constraints) -> Structure:
        """Return a general structure, which the search then simplifies."""
        delays, input_count = constraints.delays, records.inputs.shape[1]
        if delays is None:
            regression = ArxRegression(records, self.arx_options)
            delays = regression.estimate_delays(
                min_lags=[int(k in constraints.controlled_inputs) for k in range(input_count)]
            )
        feedthrough = constraints.find_allowed_feedthrough(delays[:input_count])
        return Structure(delays, feedthrough, has_baselines=len(records.lengths) > 1)

    def _fit_varx(self, records: Records, structure: Structure) -> VarxModel:
        """Return the ARX model of the signals with their dead times removed."""
        lengths, output_delays = tuple(records.lengths), structure.output_delays
        shifts = np.array([*structure.input_delays, *np.negative(output_delays)]) + max(
            output_delays
        )
        sample_indices = compute_sample_indices(lengths)
        rows = np.arange(len(sample_indices))[:, None] - np.minimum(shifts, sample_indices[:, None])
        values = np.take_along_axis(np.hstack([records.inputs, records.regressor_outputs]), rows, 0)
        has_feedthrough = np.array(structure.feedthrough, bool)
        return VarxModel(
            values, records.is_observed, shifts.max(), lengths, has_feedthrough, self.varx_options
        )


def _starts_at_extreme(records: Records, max_distance: float = 0.1) -> bool:
    """Return whether each output starts near an end of its range, as with the actuators off."""
    outputs = records.regressor_outputs
    positions = (outputs[records.first_rows] - outputs.min(axis=0)) / np.ptp(outputs, axis=0)
    return bool(np.all(np.minimum(positions, 1 - positions) < max_distance))


def _starts_quietly(
    records: Records, sample_count: int = 3, max_ratio: float = 0.25, max_input_range: float = 0.05
) -> bool:
    """Return whether the first inputs are constant, and the outputs change much less than later."""
    outputs = records.regressor_outputs
    if records.lengths.min() <= sample_count:
        return False
    first_inputs = records.inputs[records.first_rows + np.arange(sample_count + 1)[:, None]]
    changes = (outputs[sample_count:] - outputs[:-sample_count]) ** 2
    is_quiet = changes[records.first_rows] < max_ratio * changes.mean(axis=0)
    return bool(is_quiet.all() and np.all(np.ptp(first_inputs, axis=0) < max_input_range))


def _has_steady_prefix(records: Records, min_samples: int = 20, max_range: float = 0.05) -> bool:
    """Return whether each record begins with constant inputs, and outputs without a trend."""
    for first, length in zip(records.first_rows, records.lengths, strict=True):
        inputs, outputs = (x[first:][:length] for x in (records.inputs, records.regressor_outputs))
        count = np.any(inputs != inputs[0], axis=1).argmax()
        if count < min_samples:
            return False
        early, late = (half.mean(axis=0) for half in np.array_split(outputs[:count], 2))
        if np.any(np.abs(late - early) > max_range * np.ptp(outputs, axis=0)):
            return False
    return True
