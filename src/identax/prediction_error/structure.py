"""The discrete choices that define a model, apart from its order."""

import dataclasses
import enum

import jax
import numpy as np
from jaxtyping import Int

# In samples, for each input and then for each output.
Delays = tuple[int, ...]

# The longest dead time, in samples. Each sample of it is a state of the model.
MAX_DELAY = 150


class Start(enum.Enum):
    """What is assumed about the time before a record.

    The first four are steady states: at the record's first inputs, at the lowest or highest of all,
    as when the actuators were off, or midway, as before a binary test. The last two have a free
    initial state. For a dead time, `FREE` holds the first inputs, and `UNKNOWN_INPUTS` predicts
    nothing until the dead time ends.
    """

    FIRST = enum.auto()
    LOWEST = enum.auto()
    MIDDLE = enum.auto()
    HIGHEST = enum.auto()
    FREE = enum.auto()
    UNKNOWN_INPUTS = enum.auto()

    @property
    def is_steady(self) -> bool:
        return self not in (Start.FREE, Start.UNKNOWN_INPUTS)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    """The choices.

    Attributes:
        delays: The dead times.
        feedthrough: Whether each input, after its dead time, has a column of D.
        start: The assumption about the time before each record.
        has_gain: Whether the noise drives the plant's states, through K.
        noise_size: The coefficients of each output's disturbance, which are alternately
            autoregressive and moving-average ones.
        has_drift: Whether each output has a linear trend in each record.
        has_baselines: Whether each record has its own output offsets.
    """

    delays: Delays
    feedthrough: tuple[bool, ...]
    start: Start = Start.FREE
    has_gain: bool = False
    noise_size: int = 0
    has_drift: bool = False
    has_baselines: bool = False

    @property
    def input_count(self) -> int:
        return len(self.feedthrough)

    @property
    def input_delays(self) -> Delays:
        return self.delays[: self.input_count]

    @property
    def output_delays(self) -> Delays:
        return self.delays[self.input_count :]

    @property
    def noise_orders(self) -> tuple[int, int]:
        """The degrees of the disturbance's autoregressive and moving-average polynomials."""
        return (self.noise_size + 1) // 2, self.noise_size // 2

    def compute_total_delays(self) -> Int[np.ndarray, "outputs inputs"]:
        """Return the dead time from each input to each output."""
        return np.add.outer(self.output_delays, np.array(self.input_delays, int))

    def count_parameters(self, order: int, record_count: int) -> int:
        """Return the number of real parameters that the data determine."""
        output_count = len(self.output_delays)
        per_state = self.input_count + output_count * (1 + self.has_gain)
        per_state += 0 if self.start.is_steady else record_count
        per_output = 1 + sum(self.feedthrough) + self.noise_size
        per_output += record_count * (self.noise_orders[0] + self.has_drift)
        per_output += (record_count - 1) * self.has_baselines
        return order * per_state + output_count * per_output
