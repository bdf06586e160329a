"""The user's constraints on a linear model, and the settings of the search for one."""

import dataclasses
from typing import Literal

import numpy as np

from identax.prediction_error.records import Records
from identax.prediction_error.structure import Delays, Start, Structure

NoiseChoice = Literal["auto", "output_error", "innovations"]
InitialStateChoice = Literal["auto", "estimate", "steady"]


@dataclasses.dataclass(frozen=True)
class Constraints:
    """The keywords of `fit_state_space`, with None for "auto", and what follows from the data.

    Attributes:
        has_feedback: Whether the outputs affect the inputs.
        controlled_inputs: The inputs whose correlation with the simultaneous outputs may be a
            controller's, and so is not a feedthrough.
        start: The only start to try, if it is not None.
        may_drift: False once a more general search has found no drift.
    """

    order: int | None
    delays: Delays | None
    noise: NoiseChoice
    feedthrough: bool | None
    initial_state: InitialStateChoice
    stable: bool
    removes_outliers: bool
    has_inputs: bool
    has_feedback: bool = False
    controlled_inputs: frozenset[int] = frozenset()
    start: Start | None = None
    may_drift: bool = True

    @property
    def allows_drift(self) -> bool:
        return self.has_inputs and self.noise != "output_error" and self.may_drift

    def find_allowed_feedthrough(self, input_delays: Delays) -> tuple[bool, ...]:
        """Return, for each input, whether it may have a feedthrough."""
        if self.feedthrough is not None:
            return (self.feedthrough,) * len(input_delays)
        return tuple(
            delay > 0 or column not in self.controlled_inputs
            for column, delay in enumerate(input_delays)
        )

    def allows_structure(self, structure: Structure) -> bool:
        """Return whether the dead times and the feedthrough of `structure` are allowed."""
        allowed = self.find_allowed_feedthrough(structure.input_delays)
        return self.delays in (None, structure.delays) and all(
            is_allowed if has_feedthrough else not self.feedthrough
            for has_feedthrough, is_allowed in zip(structure.feedthrough, allowed, strict=True)
        )

    def list_starts(self, structure: Structure, records: Records) -> list[Start]:
        """Return the allowed starts that differ for these records, the most general first."""
        if self.start is not None:
            return [self.start]
        starts = []
        if self.initial_state != "steady":
            starts += [Start.UNKNOWN_INPUTS] * any(structure.delays) + [Start.FREE]
        if self.initial_state != "estimate":
            first_levels = records.compute_input_levels(Start.FIRST)
            starts += [Start.FIRST] + [
                start
                for start in (Start.LOWEST, Start.MIDDLE, Start.HIGHEST)
                if not np.array_equal(records.compute_input_levels(start), first_levels)
            ]
        return starts


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """Settings of the search over orders and structures.

    Attributes:
        max_order: The highest order that is selected automatically.
        max_parameter_fraction: The most parameters per measured output value.
        max_orders_without_improvement: The order stops rising after this many orders that do not
            lower the criterion. A resonance needs two.
        short_record_fraction: If order 1 has more parameters than this per measured output value,
            twice as many orders are tried, since the modes may be significant only together.
        max_start_log_ratio: A start is skipped if its log variance exceeds the best fit's by this.
        min_log_ratio_per_state: Each state beyond the sixth must lower the log variance by this.
        min_hidden_log_ratio: The order also keeps rising while each state lowers the log variance
            of the white-noise fit by this, and the ARX model's is lower than the best by this.
        min_drift_log_ratio: A white-noise fit has a drift if that lowers its log variance by this.
        max_step_error: A step response with a higher relative standard error is undetermined.
        min_settling_decay, unsettled_log_ratio: Each state whose log decay over the longest record
            is below the first must then lower the log variance by the second.
        max_simulation_difference: Further states must then also change an output by this fraction
            of its standard deviation.
        max_local_delay: A longer dead time is also compared with none.
        max_order_reduction: The lower orders that each revision tries.
        max_rounds: The most revisions of all choices.
        min_section_count: The smallest program holds twice this many states.
        section_growth: The ratio of the sizes of successive programs.
    """

    max_order: int = 32
    max_parameter_fraction: float = 0.8
    max_orders_without_improvement: int = 2
    short_record_fraction: float = 0.05
    max_start_log_ratio: float = 0.4
    min_log_ratio_per_state: float = 0.02
    min_hidden_log_ratio: float = 0.06
    min_drift_log_ratio: float = 1.5
    max_step_error: float = 0.1
    min_settling_decay: float = 3.0
    unsettled_log_ratio: float = 0.1
    max_simulation_difference: float = 0.08
    max_local_delay: int = 8
    max_order_reduction: int = 3
    max_rounds: int = 4
    min_section_count: int = 4
    section_growth: float = 1.5
