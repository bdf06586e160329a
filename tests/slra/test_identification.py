import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.signal import butter, lfilter

import identax as ix
from benchmarks import banded
from benchmarks.data import generate_record, load_daisy_cases
from benchmarks.output_error import minimize_output_error
from identax.examples import markovsky
from tests.helpers import markov, needs_data, no_compilation, random_system, record

SISO = random_system(1, 1, 2)
W = record(SISO, 100, noise=0.1)
seeds = st.integers(0, 10**6)


@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 2, 3), (1, 3, 2), (0, 2, 4), (2, 2, 0)])
@given(seed=seeds)
def test_noise_free_records_recover_system(shape, seed):
    system = random_system(*shape, seed)
    offset = np.random.default_rng(seed).normal(size=sum(shape[:2])) * 10
    records = [record(system, length) + offset for length in (40, 57, 9)]
    fit = ix.ident(records, inputs=shape[0], order=shape[2], offset=True)
    assert fit.misfit < 1e-10
    assert_allclose(markov(fit.model), markov(system), atol=1e-7)
    assert_allclose(np.poly(fit.model.poles()), np.poly(np.linalg.eigvals(system[0])), atol=1e-7)
    for w, state in zip(records, fit.initial_state, strict=True):
        assert_allclose(fit.model.simulate(w[:, : shape[0]], state), w[:, shape[0] :], atol=1e-7)


@pytest.mark.parametrize("number", [9, 10])
def test_examples_9_and_10_reach_the_output_error_optimum(number):
    for seed in range(3):
        records = markovsky.records_example(number, 0.1, seed)
        fit = ix.ident(records, inputs=1, lag=2, exact="inputs")
        assert_allclose(fit.misfit, minimize_output_error(records, 2), rtol=1e-9)


@pytest.mark.parametrize("number", [11, 12, 13])
def test_examples_11_to_13_converge_from_default_starts(number):
    def fit_example(noise, seed):
        return ix.ident(
            markovsky.gaps_example(number, noise, seed), inputs=1, lag=2, exact="inputs"
        )

    assert (
        sum(markovsky.angle(fit_example(0.01, seed).model.kernel) < 0.05 for seed in range(20))
        >= 19
    )
    assert fit_example(0, 0).misfit < 1e-12


def test_errors_in_variables_reach_the_optimum_of_the_banded_misfit():
    weights = np.array([1, 100])
    fit = ix.ident(W, inputs=1, lag=2, weights=weights)
    best = minimize(
        lambda R: banded.project_record(R.reshape(3, 1, 2), W, 1 / weights).misfit,
        np.ravel(ix.LinearModel(*SISO).kernel),
    )
    assert_allclose(fit.misfit, best.fun, rtol=1e-8)
    assert_allclose(
        fit.trajectory,
        banded.project_record(best.x.reshape(3, 1, 2), W, 1 / weights).trajectory,
        atol=1e-4,
    )
    assert_allclose(ix.misfit(fit.model, W, weights=weights), fit.misfit, rtol=1e-12)


def test_scipy_reference_converges_to_same_optimum():
    system = random_system(1, 2, 2)
    w, kernel = record(system, 100, 0.1), np.asarray(ix.LinearModel(*system).kernel)
    for _ in range(15):
        kernel = banded.take_step(kernel, w, np.ones(3), 1e-6)
    assert_allclose(
        ix.ident(w, 1, 1).misfit, banded.project_record(kernel, w, np.ones(3)).misfit, rtol=1e-10
    )


def test_static_fit_is_total_or_ordinary_least_squares():
    w = record(random_system(2, 1, 0), 100, 0.3) + np.array([5, -3, 8])
    total = ix.ident(w, inputs=2, lag=0, offset=True)
    assert_allclose(total.misfit, np.linalg.svd(w - w.mean(axis=0))[1][-1])
    assert_allclose(total.model.offset, w.mean(axis=0))
    ordinary = ix.ident(w, inputs=2, lag=0, exact="inputs")
    assert_allclose(ordinary.model.D[0], np.linalg.lstsq(w[:, :2], w[:, 2])[0], rtol=1e-7)


known_local_minimum = pytest.mark.xfail(strict=True, reason="no start reaches the best minimum")


# About 2% of these problems end in a worse local minimum, so random seeds would fail at random.
@pytest.mark.parametrize(
    ("shape", "system_seeds"),
    [
        ((1, 1, 4), range(30)),
        ((2, 2, 5), [*range(10), *range(11, 16)]),
        pytest.param((1, 1, 4), [125], marks=known_local_minimum),
        pytest.param((2, 2, 5), [10], marks=known_local_minimum),
    ],
)
def test_default_starts_match_start_at_true_model(shape, system_seeds):
    for seed in system_seeds:
        system = random_system(*shape, seed)
        w, options = record(system, 300, 0.3), {"inputs": shape[0], "order": shape[2]}
        from_truth = ix.ident(w, start=ix.LinearModel(*system), **options)
        assert ix.ident(w, **options).misfit <= from_truth.misfit * (1 + 1e-4), seed


@pytest.mark.parametrize("noise", [0, 1e-8, 1e-3])
def test_lag_search_finds_unbalanced_lags_of_decoupled_outputs(noise):
    for seed in range(4):
        (A, B, C, D), (a, b, c, d) = random_system(1, 1, 3, seed), random_system(1, 1, 1, seed + 9)
        system = block_diag(A, a), np.vstack([B, b]), block_diag(C, c), np.vstack([D, d])
        w = record(system, 300, noise)
        fit = ix.ident(w, inputs=1, order=4)
        assert fit.model.lags == (3, 1)
        assert_allclose(markov(fit.model), markov(system), atol=1e-10 + 5 * noise)
        assert ix.ident(w, inputs=1, lag=[1, 3]).misfit == fit.misfit


@pytest.mark.parametrize("poles", [[0.9, 0.8], [0.5j, -0.5j]])
def test_output_subsampled_by_three_is_reconstructed(poles):
    u = lfilter([1], [1, -abs(poles[0])], np.random.default_rng(0).normal(size=1000))
    w = np.column_stack([u, lfilter([0, 1, 0.5], np.poly(poles), u)])
    incomplete = np.where((np.arange(1000) % 3 > 0)[:, None] & [False, True], np.nan, w)
    assert_allclose(ix.ident(incomplete, 1, 2, exact="inputs").trajectory[3:], w[3:], atol=1e-7)


def test_oversampled_system_reaches_noise_level():
    numerator, denominator = butter(4, 0.005)
    u, noise = np.random.default_rng(0).normal(size=(2, 3000))
    y = lfilter(numerator, denominator, u)
    fit = ix.ident(np.column_stack([u, y + 0.01 * y.std() * noise]), 1, 4, exact="inputs")
    assert fit.misfit < 0.01 * y.std() * np.linalg.norm(noise)


def test_blockwise_fit_of_long_record_is_optimal():
    w = generate_record(2, 2, 1, 30_000)
    fit, variance = ix.ident(w, 2, 1, exact="inputs"), np.array([0, 0, 1, 1])
    refined = banded.take_step(np.asarray(fit.model.kernel), w, variance, 1e-9)
    assert_allclose(fit.misfit, banded.project_record(refined, w, variance).misfit, rtol=1e-10)
    assert fit.steps < 10


@given(powers=st.tuples(st.integers(-9, 9), st.integers(-9, 9)))
def test_units_rescale_the_output_error_fit(powers):
    units = 10.0 ** np.array(powers)
    unscaled, scaled = (ix.ident(w, 1, 2, exact="inputs") for w in (W, W * units))
    assert_allclose(scaled.misfit, unscaled.misfit * units[1], rtol=1e-10)
    assert_allclose(scaled.model.poles(), unscaled.model.poles(), rtol=1e-7)
    assert_allclose(
        ix.ident(W * units[0], 1, 2).misfit, ix.ident(W, 1, 2).misfit * units[0], rtol=1e-10
    )


def test_fit_is_invariant_to_record_and_column_order():
    system = random_system(2, 2, 3)
    records = [record(system, length, 0.1) for length in (40, 57, 9)]
    fit = ix.ident(records, inputs=2, order=3, offset=True)
    permuted = ix.ident(
        [w[:, [2, 1, 3, 0]] for w in records[::-1]], inputs=[3, 1], order=3, offset=True
    )
    assert_allclose(permuted.misfit, fit.misfit, rtol=1e-10)
    assert_allclose(markov(permuted.model), markov(fit.model), atol=1e-5)


def test_frame_labels_are_preserved():
    frame = pd.DataFrame(W[:, ::-1], columns=["temp", "heater"], index=np.arange(100) * 0.08)
    fit = ix.ident(frame, inputs=["heater"], lag=2, exact=["heater"], weights={"temp": 4}, dt=0.08)
    assert_allclose(fit.misfit, 2 * ix.ident(W, 1, 2, exact="inputs").misfit)
    assert (fit.model.names, fit.model.inputs, fit.model.dt) == (("temp", "heater"), (1,), 0.08)
    pd.testing.assert_series_equal(fit.trajectory["heater"], frame["heater"], check_exact=True)
    simulated = fit.model.simulate(frame, fit.initial_state)
    pd.testing.assert_frame_equal(simulated, fit.trajectory[["temp"]])
    unpickled = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(unpickled.trajectory, fit.trajectory)
    assert "heater" in str(unpickled)


@pytest.mark.parametrize(
    "options",
    [
        {"exact": [0]},
        {"exact": [True, False]},
        {"exact": np.tile([True, False], (100, 1))},
        {"weights": [np.inf, 1]},
        {"weights": np.tile([np.inf, 1], (100, 1))},
        {"exact": "inputs", "weights": np.ones(100)},
    ],
)
def test_equivalent_exact_specifications_agree(options):
    assert (
        ix.ident(W, np.int64(1), np.int32(2), **options).misfit
        == ix.ident(W, 1, 2, exact="inputs").misfit
    )


def test_zero_past_identifies_system_from_step_response():
    u = np.ones(100)
    w = np.column_stack([u, ix.LinearModel(*SISO).simulate(u)])
    fit = ix.ident(w, 1, 2, exact="inputs", past=0)
    assert_allclose(markov(fit.model), markov(SISO), atol=1e-9)
    assert_allclose(fit.initial_state, 0, atol=1e-9)


def test_undetermined_marks_interior_of_input_gap():
    w = record(SISO, 100)
    incomplete = w.copy()
    incomplete[20:30], incomplete[50:60, 1], incomplete[80, 0] = np.nan, np.nan, np.nan
    fit = ix.ident(incomplete, 1, 2, exact="inputs")
    expected = np.zeros(w.shape, bool)
    expected[20:30] = True
    assert_array_equal(fit.undetermined, expected)
    assert_allclose(fit.trajectory[~expected], w[~expected], atol=1e-9)
    assert "31 values missing, 20 of them undetermined" in str(fit)


def test_undetermined_marks_noise_dominated_imputation():
    w = record((0.5 * np.eye(1), np.eye(1), 0.01 * np.eye(1), np.zeros((1, 1))), 3000)
    w[:, 1] += 0.1 * np.random.default_rng(1).normal(size=3000)
    w[50, 0] = w[70, 1] = np.nan
    fit = ix.ident(w, 1, 1, exact="inputs")
    assert np.argwhere(fit.undetermined).tolist() == [[50, 0]]


def test_zero_steps_return_given_start():
    start = ix.LinearModel(*SISO, dt=0.5)
    with pytest.warns(ix.FitWarning, match="max_steps"):
        fit = ix.ident(W, 1, start=start, max_steps=0)
    assert (fit.status, fit.steps, fit.model.dt) == (ix.Status.MAX_STEPS, 0, 0.5)
    assert_allclose(fit.misfit, ix.misfit(start, W))
    assert_allclose(ix.ident(W, 1, 2, starts=1).misfit, ix.ident(W, 1, start=fit.model).misfit)


def test_similar_length_does_not_recompile():
    w = generate_record(1, 1, 2, 1150)

    def call_public_functions(samples):
        fit = ix.ident(w[:samples], 1, 2)
        ix.smooth(fit.model, w[:samples])
        return str(fit), fit.trajectory, fit.model.simulate(w[:samples, 0], fit.initial_state)

    call_public_functions(1000)
    with no_compilation():
        for samples in (900, 999, 1024, 1100):
            call_public_functions(samples)


@needs_data
@pytest.mark.parametrize("mode", ["oe", "eiv"])
@pytest.mark.slow
@pytest.mark.timeout(1200)  # It compiles 16 programs.
def test_daisy_misfits_are_no_higher_than_slra(mode):
    near_best_count = 0
    for case in load_daisy_cases(mode):
        misfit = ix.ident(case.w, **case.options).misfit
        assert not misfit > case.reference["slra_misfit"] * 1.0001, case.name
        near_best_count += bool(misfit <= case.reference["best_known_misfit"] * 1.01)
    assert near_best_count >= 16
