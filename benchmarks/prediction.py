"""One-step prediction on DAISY: `fit_state_space` against each of SIPPY's predictors.

Every model is fitted to the first 70% of a record, predicts all of it, and is scored on the rest.
SIPPY gets the order that Markovsky's paper uses, and a method that fails scores 0.
"""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
from scipy.signal import lfilter

import identax as ix
from benchmarks.automatic import TRAINING_FRACTIONS, Signals, split_record
from benchmarks.data import load_daisy_cases
from benchmarks.measure import print_header, print_row

SUBSPACE_METHODS = ("N4SID", "MOESP", "CVA", "PARSIM-K", "PARSIM-S", "PARSIM-P")
METHODS = (*SUBSPACE_METHODS, "ARX", "ARMAX")


def predict_with_sippy(method: str, training: Signals, record: Signals, lag: int) -> np.ndarray:
    """Return the one-step predictions of `record`."""
    from sippy_unipi import system_identification
    from sippy_unipi.functionsetSIM import SS_lsim_predictor_form

    input_mean, output_mean = (x.mean(axis=0) for x in training)
    u, y = (record.u - input_mean).T, (record.y - output_mean).T
    data = y[:, : len(training.y)].copy(), u[:, : len(training.u)].copy()
    if method in SUBSPACE_METHODS:
        horizon = min(20, len(training.y) // (2 * (len(u) + len(y))))
        model = system_identification(
            *data,
            method,
            SS_fixed_order=lag * len(y),
            SS_f=horizon,
            SS_p=horizon,
            SS_D_required=True,
        )
        matrices = model.A_K, model.B_K, model.C, model.D, model.K
        return output_mean + SS_lsim_predictor_form(*matrices, y, u)[1].T

    shape = len(y), len(u)
    na, nb, delays = [lag] * len(y), np.full(shape, lag).tolist(), np.zeros(shape, int).tolist()
    if shape == (1, 1):
        na, nb, delays = lag, lag, 0
    orders = [na, nb, delays] if method == "ARX" else [na, nb, na, delays]
    model = system_identification(*data, method, **{f"{method}_orders": orders})
    return output_mean + (y - compute_polynomial_errors(model.G, model.H, u, y)).T


def compute_polynomial_errors(plant: Any, noise: Any, u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return (A y − B u) / C for the transfer functions `plant` = B / A and `noise` = C / A."""
    errors = []
    for row, output in enumerate(y):
        a, c = noise.den[row][0], noise.num[row][0]
        error = lfilter(a, c, output)
        for b, denominator, column in zip(plant.num[row], plant.den[row], u, strict=True):
            error -= lfilter(np.pad(b, (len(denominator) - len(b), 0)), c, column)
        errors.append(error)
    return np.array(errors)


def score_prediction(measured: np.ndarray, predicted: np.ndarray) -> float:
    """Return the fit in percent to the last rows of `predicted`."""
    errors = measured - predicted[-len(measured) :]
    ratio = np.linalg.norm(errors) / np.linalg.norm(measured - measured.mean(axis=0))
    return float(100 * (1 - ratio)) if ratio < 1 else 0.0


def main() -> None:
    print_header("set", "identax", *METHODS, "best of these")
    rows = []
    for case in load_daisy_cases("oe"):
        training, validation = split_record(case, TRAINING_FRACTIONS[0])
        record = Signals(*np.hsplit(case.full_record, [case.options["inputs"]]))
        scores = [score_prediction(validation.y, ix.fit_state_space(*training).predict(*record))]
        for method in METHODS:
            predicted = np.full(record.y.shape, np.nan)
            with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
                predicted = predict_with_sippy(method, training, record, case.options["lag"])
            scores.append(score_prediction(validation.y, predicted))
        rows.append([*scores, max(scores[1:])])
        print_row(case.name, *rows[-1])
    print_row("mean", *np.mean(rows, axis=0))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
