"""Randomly drawn plant tests, of the kinds that control and vibration engineers run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import signal


class Channel(NamedTuple):
    """A discrete transfer function from one input to one output, in powers of the delay."""

    sections: list[tuple[np.ndarray, np.ndarray]]

    def simulate(self, u: np.ndarray) -> np.ndarray:
        return sum(signal.lfilter(*section, u) for section in self.sections)


class PlantTest(NamedTuple):
    """Records, and the true step response, of the shape (samples, outputs, inputs)."""

    u: np.ndarray | list[np.ndarray]
    y: np.ndarray | list[np.ndarray]
    step_response: np.ndarray


def discretize_plant(numerator: list[float], denominator: np.ndarray, delay: int = 0) -> Channel:
    """Return a continuous transfer function behind a zero-order hold of one time unit."""
    b, a, _ = signal.cont2discrete((numerator, denominator), 1.0)
    return Channel([(np.r_[np.zeros(delay), b[0]], a)])


def draw_process(random: np.random.Generator, slowest: float = 60, max_delay: int = 25) -> Channel:
    """Return one or two lags with a dead time, and a gain of magnitude 1."""
    time_constant = slowest * random.uniform(0.3, 1)
    denominator = np.array([time_constant, 1])
    if random.random() < 0.5:
        denominator = np.polymul(denominator, [time_constant * random.uniform(0.1, 0.6), 1])
    return discretize_plant([random.choice([-1, 1])], denominator, random.integers(max_delay + 1))


def draw_binary(random: np.random.Generator, sample_count: int, hold: int) -> np.ndarray:
    return random.choice([-1.0, 1.0], sample_count // hold + 1).repeat(hold)[:sample_count]


def draw_staircase(random: np.random.Generator, sample_count: int, step_count: int) -> np.ndarray:
    times = (np.arange(step_count) + random.uniform(0.3, 1, step_count)) / (step_count + 0.5)
    levels = np.r_[0, random.uniform(-1, 1, step_count)]
    return levels[np.searchsorted(times * sample_count, np.arange(sample_count))]


def build_step(sample_count: int, time: int) -> np.ndarray:
    return 1.0 * (np.arange(sample_count) >= time)


def run_test(
    random: np.random.Generator, plant: Channel, u: np.ndarray, noise: float, horizon: int = 300
) -> PlantTest:
    """Return the response from rest, with white noise of the standard deviation `noise`."""
    y = plant.simulate(u) + noise * random.normal(size=len(u))
    return PlantTest(u, y, plant.simulate(np.ones(horizon))[:, None, None])


def draw_step_test(random: np.random.Generator, time: int = 100, noise: float = 0.01) -> PlantTest:
    return run_test(random, draw_process(random), build_step(time + 500, time), noise)


def draw_pulse_test(random: np.random.Generator) -> PlantTest:
    u = build_step(600, 50) - build_step(600, 50 + random.integers(20, 80))
    return run_test(random, draw_process(random), u, 0.005)


def draw_ramp_test(random: np.random.Generator) -> PlantTest:
    """A rate limit spreads the step over many samples."""
    u = np.clip((np.arange(600) - 100) / random.uniform(20, 80), 0, 1)
    return run_test(random, draw_process(random, 30), u, 0.01)


def draw_binary_test(random: np.random.Generator) -> PlantTest:
    return run_test(random, draw_process(random, 30), draw_binary(random, 1000, 15), 0.03)


def draw_staircases_test(random: np.random.Generator, output_count: int = 2) -> PlantTest:
    """Each input has a dead time, and a lag of its own to each output."""
    u = np.column_stack([draw_staircase(random, 1200, 8) for _ in range(2)])
    delays = random.integers(12, size=2)
    plants = [
        [
            discretize_plant([random.uniform(0.4, 1)], [random.uniform(10, 50), 1], delay)
            for delay in delays
        ]
        for _ in range(output_count)
    ]
    y = np.column_stack([sum(map(Channel.simulate, row, u.T)) for row in plants])
    steps = np.array([[plant.simulate(np.ones(300)) for plant in row] for row in plants])
    return PlantTest(u, y + 0.01 * random.normal(size=y.shape), np.moveaxis(steps, -1, 0))


def draw_step_or_binary_test(random: np.random.Generator) -> PlantTest:
    return draw_step_test(random) if random.random() < 0.5 else draw_binary_test(random)


def draw_outliers_test(random: np.random.Generator) -> PlantTest:
    test = draw_step_or_binary_test(random)
    count = random.integers(1, 20)
    magnitudes = random.choice([-1, 1], count) * 10 ** random.uniform(-0.3, 1.5, count)
    test.y[random.choice(len(test.y), count, replace=False)] += magnitudes
    return test


def draw_sentinels_test(random: np.random.Generator) -> PlantTest:
    """The logger writes a code for single samples, and for one longer failure."""
    test = draw_step_or_binary_test(random)
    y, first = test.y + 5, random.integers(300, 550)
    is_lost = random.random(len(y)) < 0.01
    is_lost[first : first + random.integers(1, 40)] = True
    return test._replace(y=np.where(is_lost, random.choice([-999, 9999, 0]), y))


def draw_input_sentinels_test(random: np.random.Generator) -> PlantTest:
    test = draw_binary_test(random)
    test.u[random.choice(1000, random.integers(1, 10))] = -999
    return test


def draw_drift_test(random: np.random.Generator) -> PlantTest:
    test = draw_step_or_binary_test(random)
    return test._replace(y=test.y + random.uniform(-0.003, 0.003) * np.arange(len(test.y)))


def draw_random_walk_test(random: np.random.Generator) -> PlantTest:
    test = draw_binary_test(random)
    return test._replace(y=test.y + 0.01 * random.normal(size=1000).cumsum())


def draw_colored_step_test(random: np.random.Generator) -> PlantTest:
    test = draw_step_test(random, noise=0.003)
    return test._replace(y=test.y + signal.lfilter([0.005], [1, -0.9], random.normal(size=600)))


def draw_load_step_test(random: np.random.Generator) -> PlantTest:
    """An unmeasured load changes once."""
    test, load = draw_binary_test(random), build_step(1000, random.integers(200, 800))
    return test._replace(y=test.y + 0.5 * discretize_plant([1], [20, 1]).simulate(load))


def draw_periodic_disturbance_test(random: np.random.Generator) -> PlantTest:
    test = draw_binary_test(random)
    return test._replace(y=test.y + 0.3 * np.sin(np.arange(1000) / random.uniform(1, 40)))


def draw_quantized_test(random: np.random.Generator) -> PlantTest:
    test = draw_step_test(random, noise=random.choice([0, 0.003, 0.01]))
    resolution = random.uniform(0.02, 0.08)
    return test._replace(y=resolution * np.round(test.y / resolution + random.random()))


def draw_step_or_binary(random: np.random.Generator) -> np.ndarray:
    return build_step(600, 100) if random.random() < 0.5 else draw_binary(random, 1000, 15)


def draw_inverse_response_test(random: np.random.Generator) -> PlantTest:
    slow = random.uniform(20, 50)
    denominator = np.polymul([slow, 1], [slow * random.uniform(0.2, 0.6), 1])
    plant = discretize_plant(
        [-slow * random.uniform(0.3, 1.5), 1], denominator, random.integers(10)
    )
    return run_test(random, plant, draw_step_or_binary(random), 0.01)


def draw_underdamped_test(random: np.random.Generator) -> PlantTest:
    frequency, damping = random.uniform(0.04, 0.3), random.uniform(0.1, 0.7)
    denominator = [frequency**-2, 2 * damping / frequency, 1]
    plant = discretize_plant([1], denominator, random.integers(20))
    return run_test(random, plant, draw_step_or_binary(random), 0.02)


def draw_high_order_test(random: np.random.Generator) -> PlantTest:
    lags = np.poly1d([random.uniform(5, 20), 1]) ** random.integers(3, 6)
    return run_test(
        random, discretize_plant([1], lags.coefficients), draw_step_or_binary(random), 0.01
    )


def draw_integrator_test(random: np.random.Generator) -> PlantTest:
    plant = discretize_plant([0.01], [random.uniform(3, 20), 1, 0], random.integers(10))
    u = draw_step_or_binary(random)
    return run_test(random, plant, u, 0.01, horizon=200)


def draw_closed_loop_test(random: np.random.Generator, noise_pole: float = 0.95) -> PlantTest:
    """A PI controller follows a binary reference against a colored disturbance."""
    pole, delay, sample_count = random.uniform(0.8, 0.92), random.integers(3), 3000
    plant = Channel([(np.r_[np.zeros(1 + delay), 1 - pole], np.array([1, -pole]))])
    disturbance = signal.lfilter([0.05], [1, -noise_pole], random.normal(size=sample_count))
    reference = draw_binary(random, sample_count, 30)
    return close_loop(plant, reference, disturbance)


def close_loop(
    plant: Channel,
    reference: np.ndarray,
    disturbance: np.ndarray,
    gains: tuple[float, float] = (1, 0.1),
) -> PlantTest:
    """Return the records under a PI controller with the proportional and integral `gains`."""
    ((b, a),), numerator = plant.sections, [sum(gains), -gains[0]]
    add = np.polynomial.polynomial.polyadd
    characteristic = add(np.convolve(a, [1, -1]), np.convolve(b, numerator))
    u = signal.lfilter(np.convolve(a, numerator), characteristic, reference - disturbance)
    y = signal.lfilter(np.convolve(b, numerator), characteristic, reference - disturbance)
    return PlantTest(u, y + disturbance, plant.simulate(np.ones(100))[:, None, None])


def draw_chirp_test(random: np.random.Generator) -> PlantTest:
    u = np.asarray(signal.chirp(np.arange(1000), 0.001, 1000, random.uniform(0.03, 0.1)))
    return run_test(random, draw_process(random, 20, max_delay=15), u, 0.01)


def draw_relay_test(random: np.random.Generator) -> PlantTest:
    """A relay with hysteresis keeps the plant oscillating."""
    pole, delay = random.uniform(0.85, 0.95), random.integers(1, 8)
    plant = Channel([(np.r_[np.zeros(1 + delay), 1 - pole], np.array([1, -pole]))])
    u, y, state = np.zeros(600), 0.01 * random.normal(size=600), 0.0
    for time in range(600):
        y[time] += state
        u[time] = -np.sign(y[time]) if abs(y[time]) > 0.05 else u[time - 1] or 1
        state = pole * state + (1 - pole) * (u[time - delay] if time >= delay else 0)
    return PlantTest(u, y, plant.simulate(np.ones(100))[:, None, None])


def draw_multirate_test(random: np.random.Generator) -> PlantTest:
    """The output is measured at every fourth sample."""
    test = draw_binary_test(random)
    return test._replace(y=np.where(np.arange(1000) % 4, np.nan, test.y))


def build_modal_plant(frequencies: np.ndarray, dampings: np.ndarray, gains: np.ndarray) -> Channel:
    """Return a sum of modes, whose frequencies are in radians per sample."""
    modes = [
        discretize_plant([gain], [frequency**-2, 2 * damping / frequency, 1])
        for frequency, damping, gain in zip(frequencies, dampings, gains, strict=True)
    ]
    return Channel([mode.sections[0] for mode in modes])


def draw_oversampled_modes_test(random: np.random.Generator) -> PlantTest:
    count = random.integers(2, 5)
    frequencies = 0.03 * np.cumprod(random.uniform(1.15, 2.2, count))
    gains = random.uniform(0.5, 1, count)
    plant = build_modal_plant(frequencies, random.uniform(0.005, 0.02, count), gains)
    u = random.normal(size=10_000)
    return run_test(random, plant, u, 0.1 * plant.simulate(u).std(), horizon=1000)


def draw_running_test(random: np.random.Generator) -> PlantTest:
    """The record is cut from the middle of a test."""
    test = draw_binary_test(random)
    return test._replace(u=test.u[205:], y=test.y[205:])


def draw_gaps_test(random: np.random.Generator) -> PlantTest:
    test = draw_binary_test(random)
    test.u[random.random(1000) < 0.05], test.y[random.random(1000) < 0.2] = np.nan, np.nan
    return test


def draw_several_steps_test(random: np.random.Generator) -> PlantTest:
    """Three short step tests, from different steady states."""
    plant, u, y = draw_process(random, 30), [], []
    for level, size in random.uniform([-2, 0.5], [2, 1], (3, 2)):
        test = run_test(random, plant, size * build_step(200, 20), 0.01)
        u.append(level + test.u)
        y.append(level * np.sign(test.step_response[-1, 0, 0]) + test.y)
    return PlantTest(u, y, test.step_response)


KINDS: dict[str, Callable[[np.random.Generator], PlantTest]] = {
    "step": draw_step_test,
    "early step": lambda random: draw_step_test(random, time=random.integers(2, 15)),
    "late step": lambda random: draw_step_test(random, time=1500),
    "noisy step": lambda random: draw_step_test(random, noise=0.08),
    "step, colored noise": draw_colored_step_test,
    "several steps": draw_several_steps_test,
    "pulse": draw_pulse_test,
    "ramp": draw_ramp_test,
    "staircases": draw_staircases_test,
    "binary": draw_binary_test,
    "chirp": draw_chirp_test,
    "relay": draw_relay_test,
    "multirate": draw_multirate_test,
    "running": draw_running_test,
    "gaps": draw_gaps_test,
    "outliers": draw_outliers_test,
    "sentinels": draw_sentinels_test,
    "input sentinels": draw_input_sentinels_test,
    "drift": draw_drift_test,
    "random walk": draw_random_walk_test,
    "load step": draw_load_step_test,
    "periodic disturbance": draw_periodic_disturbance_test,
    "quantized": draw_quantized_test,
    "inverse response": draw_inverse_response_test,
    "underdamped": draw_underdamped_test,
    "high order": draw_high_order_test,
    "integrator": draw_integrator_test,
    "closed loop": draw_closed_loop_test,
    "oversampled modes": draw_oversampled_modes_test,
}


def draw_plant_test(kind: str, seed: int) -> PlantTest:
    """Return a test, around a random operating point."""
    random = np.random.default_rng([seed, *kind.encode()])
    u, y, step_response = KINDS[kind](random)
    input_level, output_level = random.uniform(0, 50, 2)
    if isinstance(u, list):
        return PlantTest([x + input_level for x in u], [x + output_level for x in y], step_response)
    return PlantTest(u + input_level, y + output_level, step_response)
