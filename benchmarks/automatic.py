"""`fit_state_space`: validation fit and speed on DAISY, order selection, and band coverage."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import identax as ix
from benchmarks.data import DaisyCase, generate_plant, load_daisy_cases, simulate_experiment
from benchmarks.measure import (
    compute_geometric_mean,
    print_header,
    print_row,
    run_in_new_process,
    run_sections,
    time_call,
    time_warm_calls,
)
from benchmarks.plant_experiments import Channel, close_loop, draw_binary

# The fraction of a record that is fitted. A negative fraction is taken from the end.
TRAINING_FRACTIONS = (0.7, 0.5, 0.6, 0.8, -0.7)


class Signals(NamedTuple):
    u: np.ndarray
    y: np.ndarray


def split_record(case: DaisyCase, training_fraction: float) -> tuple[Signals, Signals]:
    """Return the training part and the validation part of the unmodified record."""
    record, input_count = case.full_record, case.options["inputs"]
    row_count = math.ceil(abs(training_fraction) * len(record))
    if training_fraction > 0:
        training, validation = np.split(record, [row_count])
    else:
        validation, training = np.split(record, [-row_count])
    return (
        Signals(*np.hsplit(training, [input_count])),
        Signals(*np.hsplit(validation, [input_count])),
    )


def fit_and_validate(case: DaisyCase, training_fraction: float) -> tuple[ix.StateSpaceFit, float]:
    """Return the fit to the training part, and its score in percent on the validation part."""
    training, validation = split_record(case, training_fraction)
    fit = ix.fit_state_space(training.u, training.y)
    return fit, float(ix.compare(fit.model, validation.u, validation.y).fit)


def fit_with_sippy(u: np.ndarray, y: np.ndarray, lag: int) -> None:
    """Run SIPPY's output-error fit, and discard the result."""
    from sippy_unipi import system_identification

    output_count, input_count = shape = y.shape[1], u.shape[1]
    if input_count == output_count == 1:
        orders = [lag, lag, 0]
    else:
        orders = [np.full(shape, lag).tolist(), [lag] * output_count, np.zeros(shape, int).tolist()]
    with contextlib.redirect_stdout(io.StringIO()):
        system_identification(y.T, u.T, "OE", OE_orders=orders)


def measure_daisy_case(case: DaisyCase) -> tuple[int, bool, float, float, float, float]:
    """Return the order, the stability, the score, and the first, warm and SIPPY's seconds."""
    training, validation = split_record(case, TRAINING_FRACTIONS[0])
    # SIPPY gets the centered record, and the lag that Markovsky's paper uses.
    centered = Signals(*np.hsplit(case.w, [case.options["inputs"]]))
    fits = []
    with warnings.catch_warnings(action="ignore"):
        first_seconds = time_call(lambda: fits.append(ix.fit_state_space(*training)))
        warm_seconds = time_call(lambda: ix.fit_state_space(*training))
        (peer_seconds,) = time_warm_calls(partial(fit_with_sippy, *centered, case.options["lag"]))
        score = float(ix.compare(fits[0].model, *validation).fit)
    return fits[0].order, fits[0].stable, score, first_seconds, warm_seconds, peer_seconds


def report_daisy() -> None:
    print_header(
        "set", "order", "stable", "validation fit, %", "first call, s", "warm, s", "SIPPY's / ours"
    )
    results = []
    for case in load_daisy_cases("oe"):
        order, is_stable, score, first_seconds, warm_seconds, peer_seconds = run_in_new_process(
            measure_daisy_case, case
        ).value
        results.append((score, first_seconds, warm_seconds, peer_seconds / warm_seconds))
        print_row(case.name, order, "yes" if is_stable else "no", *results[-1])
    scores, *timings = np.transpose(results)
    timing_means = map(compute_geometric_mean, timings)
    print_row("mean; geometric for times", "", "", scores.mean(), *timing_means)


def report_splits() -> None:
    labels = [f"{'first' if x > 0 else 'last'} {abs(x):.0%}" for x in TRAINING_FRACTIONS]
    print_header("fitted", *labels)
    scores = [
        [fit_and_validate(case, fraction)[1] for fraction in TRAINING_FRACTIONS]
        for case in load_daisy_cases("oe")
    ]
    print_row("mean validation fit, %", *np.mean(scores, axis=0))


def report_order_selection() -> None:
    print_header("inputs, outputs", "noise", "true order, of 100", "lower", "higher")
    for shape in (1, 1), (2, 2):
        for autocorrelation in 0.0, 0.8:
            signs = []
            for seed in range(100):
                plant = generate_plant(1 + seed % 8, seed, *shape)
                u, y = simulate_experiment(plant, 1000, seed, 0.1, autocorrelation)
                signs.append(np.sign(ix.fit_state_space(u, y).order - plant.order))
            noise_label = "colored" if autocorrelation else "white"
            print_row(shape, noise_label, signs.count(0), signs.count(-1), signs.count(1))


def compute_coverage_mask(band: ix.Band, true_value: np.ndarray) -> np.ndarray:
    """Return where the real part of `true_value` lies within `band`."""
    return (band.low.real <= np.real(true_value)) & (np.real(true_value) <= band.high.real)


def report_coverage(draw_count: int = 500) -> None:
    print_header("noise", "step", "magnitude", "phase", "poles", "zeros")
    plant = ix.LinearModel([[0.8, 0.3], [-0.3, 0.8]], [1, 0.5], [1, -0.4], 0.6)
    for pole in 0.0, 0.8, 0.95:
        records = (simulate_experiment(plant, 1000, k, 0.2, pole) for k in range(draw_count))
        print_coverage(f"AR(1), {pole}" if pole else "white", plant, records)
    lag = ix.LinearModel(0.9, 0.1, 1)
    print_coverage("AR(1), 0.95, closed loop", lag, map(simulate_closed_loop, range(draw_count)))


def simulate_closed_loop(seed: int, sample_count: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    """Return the records of 0.1 / (z − 0.9) under PI control, with a binary reference."""
    random, lag = np.random.default_rng(seed), Channel([(np.array([0, 0.1]), np.array([1, -0.9]))])
    disturbance = np.asarray(lfilter([0.05], [1, -0.95], random.normal(size=sample_count)))
    test = close_loop(lag, draw_binary(random, sample_count, 30), disturbance)
    return np.asarray(test.u), np.asarray(test.y)


def print_coverage(
    label: str, plant: ix.LinearModel, records: Iterable[tuple[np.ndarray, np.ndarray]]
) -> None:
    omega = np.geomspace(0.03, 3, 12)
    gain = plant.frequency_response(omega)
    true_values = (
        plant.step_response(30),
        np.abs(gain),
        np.unwrap(np.angle(gain), axis=0),
        plant.poles(),
        plant.zeros(),
    )
    masks_by_draw = []
    for u, y in records:
        fit = ix.fit_state_space(u, y)
        bands = [fit.step_response(30), *fit.frequency_response(omega), fit.poles(), fit.zeros()]
        masks_by_draw.append(
            [
                compute_coverage_mask(band, np.asarray(x))
                if band.value.shape == x.shape
                else np.zeros(x.shape, bool)  # A wrong number of poles or zeros is a miss.
                for band, x in zip(bands, true_values, strict=True)
            ]
        )
    coverages = [np.mean(masks, axis=0) for masks in zip(*masks_by_draw, strict=True)]
    # Without feedthrough, the first sample of a step response is exactly zero.
    coverages[0] = coverages[0][np.asarray(true_values[0]) != 0]
    print_row(label, *(f"{x.min():.1%} to {x.max():.1%}" if x.size else "" for x in coverages))


def report_damping(draw_count: int = 40) -> None:
    """Fit the output alone of a mode with 2% damping, which white noise drives."""
    print_header("mean damping ratio", "within three standard errors", "largest error, in those")
    pole = np.exp(0.5 * (-0.02 + 1j * np.sqrt(1 - 0.02**2)))

    def compute_damping(model: ix.LinearModel) -> np.ndarray:
        exponent = np.log(np.asarray(model.poles(), complex)[0])
        return -exponent.real / abs(exponent)

    bands = []
    for seed in range(draw_count):
        force, noise = np.random.default_rng(seed).normal(size=(2, 5000))
        y = np.asarray(lfilter([0, 1], np.poly([pole, pole.conjugate()]), force))
        bands.append(ix.fit_state_space(None, y + 0.1 * y.std() * noise).band(compute_damping))
    values, std_errors, *_ = np.transpose(bands)
    errors = np.abs(values - 0.02) / std_errors
    print_row(f"{values.mean():.2%}", f"{np.sum(errors < 3)} of {draw_count}", errors.max())


def report_many_outputs() -> None:
    print_header("outputs", "selected order, for 2", "warm, s")
    u, y = simulate_experiment(generate_plant(2, 0, 1, 20), 2000, 0)
    order = ix.fit_state_space(u, y).order
    print_row(y.shape[1], order, time_call(lambda: ix.fit_state_space(u, y)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ix.FitWarning)
    run_sections(
        daisy=report_daisy,
        splits=report_splits,
        orders=report_order_selection,
        coverage=report_coverage,
        damping=report_damping,
        outputs=report_many_outputs,
    )
