"""`fit_state_space` on randomly drawn plant tests: is the step response that of the plant?"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np

import identax as ix
from benchmarks.data import get_data_directory
from benchmarks.measure import print_header, print_row
from benchmarks.plant_experiments import KINDS, PlantTest, draw_plant_test

# A model is right if its step response is everywhere within this fraction of the true peak.
MAX_RELATIVE_ERROR = 0.1


class Outcome(NamedTuple):
    fit: ix.StateSpaceFit
    relative_error: float
    has_warning: bool


def fit_plant_test(test: PlantTest) -> Outcome:
    with warnings.catch_warnings(record=True, action="always", category=ix.FitWarning) as caught:
        fit = ix.fit_state_space(test.u, test.y)
    errors = np.abs(fit.model.step_response(len(test.step_response)) - test.step_response)
    relative_errors = errors.max(axis=0) / np.abs(test.step_response).max(axis=0)
    return Outcome(fit, float(relative_errors.max()), bool(caught))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 20], metavar=("FIRST", "STOP"))
    parser.add_argument("--perturbed", action="store_true", help="refit a real record instead")
    arguments = parser.parse_args()
    if arguments.perturbed:
        report_perturbed_fits()
        return
    print_header("kind", "right", "right, warned", "wrong, warned", "wrong, silent", "median error")
    all_outcomes = []

    def print_counts(label: str, outcomes: list[tuple[float, bool]]) -> None:
        errors, has_warning = map(np.array, zip(*outcomes, strict=True))
        is_right = errors <= MAX_RELATIVE_ERROR
        masks = is_right, is_right & has_warning, ~is_right & has_warning, ~is_right & ~has_warning
        print_row(label, *(int(mask.sum()) for mask in masks), f"{np.median(errors):.1%}")

    for kind in arguments.kinds:
        tests = (draw_plant_test(kind, seed) for seed in range(*arguments.seeds))
        outcomes = [fit_plant_test(test)[1:] for test in tests]
        print_counts(kind, outcomes)
        all_outcomes += outcomes
    print_counts(f"all {len(all_outcomes)}", all_outcomes)


def report_perturbed_fits(fit_count: int = 200) -> None:
    """Fit a real record many times, with its outputs changed by rounding errors."""
    print_header("fits", "orders", "largest change of a gain", "longest warm call, s")
    table = np.loadtxt(get_data_directory("plants") / "tclab_mimo_b.csv", delimiter=",", skiprows=1)
    u, y, orders, gains, durations = table[:, 1:3], table[:, 3:5], set(), [], []
    for seed in range(fit_count):
        perturbation = 1e-12 * np.random.default_rng(seed).normal(size=y.shape)
        start_time = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ix.FitWarning):
            fit = ix.fit_state_space(u, y + perturbation)
        durations.append(time.perf_counter() - start_time)
        orders.add(fit.order)
        gains.append(fit.model.dc_gain)
    print_row(fit_count, sorted(orders), float(np.ptp(gains, axis=0).max()), max(durations[1:]))


if __name__ == "__main__":
    main()
