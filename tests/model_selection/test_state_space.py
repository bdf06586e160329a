"""Order, dead-time and stability selection by `fit_state_space`."""

import dataclasses
import pickle
from unittest import mock

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import identax as ix
from benchmarks.automatic import fit_and_validate
from benchmarks.data import generate_plant, load_daisy_cases, simulate_experiment
from benchmarks.output_error import minimize_output_error
from identax.api.linear import state_space_fit
from tests.helpers import markov, needs_data, no_compilation

IGNORE_GAIN_WARNING = pytest.mark.filterwarnings("ignore:the data do not determine the gain")
PLANT = ix.LinearModel([[0.8, 0.3], [-0.3, 0.8]], [1, 0.5], [1, -0.4], 0.6)
U, Y = simulate_experiment(PLANT, 1000, 0)


def draw_noise(seed, size=1000):
    return np.random.default_rng(seed).normal(size=size)


@pytest.fixture(scope="module")
def fit():
    return ix.fit_state_space(U + 5, Y - 40)


@pytest.mark.parametrize("order", range(1, 9))
def test_recovers_order_and_impulse_response(order):
    plant = generate_plant(order, 1000)
    fit = ix.fit_state_space(*simulate_experiment(plant, 1000, order))
    assert (fit.order, fit.stable) == (order, True)
    assert_allclose(markov(fit.model), markov(plant), atol=0.05 * np.abs(markov(plant)).max())


def test_recovers_odd_order_with_two_outputs():
    plant = generate_plant(5, 1000, 2, 2)
    fit = ix.fit_state_space(*simulate_experiment(plant, 1000, 0))
    assert fit.order == 5
    assert_allclose(np.sort_complex(fit.model.poles()), np.sort_complex(plant.poles()), atol=0.03)


def test_fit_minimizes_output_error(fit):
    error = np.linalg.norm(fit.comparison.residuals)
    without_offset = minimize_output_error([np.hstack([U, Y])], 2)
    assert 0.998 * without_offset < error <= without_offset
    exact = ix.ident(np.hstack([U + 5, Y - 40]), 1, 2, exact="inputs", offset=True)
    assert error == pytest.approx(float(exact.misfit), rel=1e-6)


def test_simulation_includes_offsets(fit):
    u = draw_noise(1, (200, 1))
    assert_allclose(fit.model.simulate(u + 5)[50:], PLANT.simulate(u)[50:] - 40, atol=0.1)
    assert_allclose(ix.compare(fit.model, U + 5, Y - 40).simulated, fit.comparison.simulated)


@given(st.integers(-9, 9), st.integers(-9, 9), st.integers(-1000, 1000))
def test_fit_is_invariant_to_units_and_offsets(fit, u_power, y_power, offset):
    scaled_fit = ix.fit_state_space(10.0**u_power * (U + offset), 10.0**y_power * (Y - offset))
    assert_allclose(
        markov(scaled_fit.model) * 10.0 ** (u_power - y_power), markov(fit.model), atol=1e-6
    )


def test_misfit_curve_reaches_noise_level_at_selected_order(fit):
    assert fit.curve.chosen == 2
    assert fit.curve.misfits[0] > fit.curve.misfits[1] > 3 * fit.curve.misfits[2]
    assert_allclose(fit.curve.misfits[2:], 0.1, rtol=0.06)
    assert "(chosen)" in repr(fit.curve)


def test_dc_gain_is_the_final_step_response():
    assert_allclose(PLANT.dc_gain, PLANT.step_response(300)[-1])


@IGNORE_GAIN_WARNING
def test_explicit_order_is_used_without_recompilation(fit):
    with no_compilation():
        assert [ix.fit_state_space(U, Y, order).order for order in (0, 1, 5)] == [0, 1, 5]


def test_recovers_dead_time():
    y = np.r_[np.zeros(12), lfilter([0, 1], [1, -0.8], U[:-12, 0])] + 0.1 * draw_noise(1)
    fit = ix.fit_state_space(U, y)
    assert fit.order == 13
    expected = np.r_[np.zeros(13), 0.8 ** np.arange(7)]
    assert_allclose(markov(fit.model, 20).ravel(), expected, atol=0.03)
    assert_allclose(fit.step_response(20).value.ravel(), expected.cumsum(), atol=0.1)
    assert ix.fit_state_space(U, y, order=1, delay=12).order == 13


@pytest.mark.parametrize("delays", [(9, 0), (7, 10)])
def test_recovers_dead_time_of_each_input(delays):
    plant = generate_plant(2, 1001, 2, 2)
    u = draw_noise(2, (1020, 2))
    delayed_u = np.column_stack([np.roll(column, k) for column, k in zip(u.T, delays, strict=True)])
    u, y = u[20:], plant.simulate(delayed_u)[20:]
    fit = ix.fit_state_space(u, y + 0.05 * y.std(axis=0) * draw_noise(3, y.shape))
    assert fit.undelayed.order == 2
    assert_allclose(fit.delays, delays, atol=1)
    assert ix.compare(fit.model, u, y).fit > 98.5


def simulate_plant(u, delay, seed=1):
    """Return the noisy output of a first-order plant with unit gain and a dead time."""
    return lfilter([0] * (delay + 1) + [0.2], [1, -0.8], u) + 0.02 * draw_noise(seed, len(u))


@pytest.mark.parametrize(("start", "delay"), [(5, 10), (5, 40), (50, 10), (50, 0)])
def test_step_input_recovers_dead_time_and_gain(start, delay):
    u = np.arange(1000) >= start
    fit = ix.fit_state_space(u, simulate_plant(u, delay))
    assert fit.order == 1 + delay
    assert fit.model.step_response(200)[-1] == pytest.approx(1, abs=0.05)


def test_step_at_record_start_is_undetermined_unless_the_start_is_steady():
    u = np.arange(1000) >= 1
    assert ix.fit_state_space(u, simulate_plant(u, 0)).model.dc_gain == pytest.approx(1, abs=0.05)
    with pytest.warns(ix.FitWarning, match="earlier samples"):
        ix.fit_state_space(u, simulate_plant(u, 0), initial_state="estimate")


def test_multisine_input_gives_no_spurious_dead_time():
    phases = np.outer(np.arange(1200), np.linspace(0.05, 2.5, 12)) + draw_noise(0, 12)
    u = np.sin(phases).sum(axis=1)
    assert ix.fit_state_space(u[200:], simulate_plant(u, 0)[200:]).order == 1


def test_recovers_long_dead_time_with_irrelevant_input_and_short_record():
    u = draw_noise(2, (1000, 2))
    fit = ix.fit_state_space(
        [u, u[:40]], [simulate_plant(u[:, 0], 120), simulate_plant(u[:40, 0], 120)]
    )
    assert fit.delays == (120, 0)


def test_recovers_dead_time_of_each_output():
    y = np.column_stack([simulate_plant(U[:, 0], 0), simulate_plant(U[:, 0], 20, seed=2)])
    fit = ix.fit_state_space(U, y)
    assert (fit.delays, fit.output_delays) == ((0,), (0, 20))
    assert_allclose(ix.compare(fit.model, U, y).output_fits, 94, atol=1)
    assert_allclose(fit.step_response(40).value, fit.model.step_response(40), atol=1e-12)


def test_different_baselines_are_not_fitted_as_integrator():
    u = [draw_noise(2, 500), draw_noise(3, 500) + 1]
    with pytest.warns(ix.FitWarning, match="different baselines"):
        fit = ix.fit_state_space(u, [simulate_plant(u[0], 0), simulate_plant(u[1], 0, seed=4) + 3])
    assert_allclose(fit.model.poles(), [0.8], atol=0.01)
    assert np.ptp(fit.baselines) == pytest.approx(3, abs=0.03)
    assert fit.poles().std_error.real < 0.005


@pytest.mark.slow
def test_gaps_and_several_experiments():
    experiments = [simulate_experiment(PLANT, samples, 3) for samples in (500, 300, 150)]
    for u, y in experiments:
        u[::37], y[60:90] = np.nan, np.nan
    fit = ix.fit_state_space(*map(list, zip(*experiments, strict=True)))
    assert fit.order == 2
    assert_allclose(markov(fit.model), markov(PLANT), atol=0.04)
    assert [len(outputs) for outputs in fit.comparison.simulated] == [500, 300, 150]
    assert np.all(fit.poles().std_error.real < 0.01)


def test_frames_provide_names_and_dt(fit):
    times = pd.date_range("2020", periods=1000, freq="10s")
    u, y = pd.Series(U[:, 0], times, name="valve"), pd.Series(Y[:, 0], times, name="flow")
    pandas_fit = ix.fit_state_space(u, y.drop(times[100:120]))
    assert (pandas_fit.model.names, pandas_fit.model.dt) == (("valve", "flow"), 10)
    assert pandas_fit.comparison.simulated.index.equals(times.delete(slice(100, 120)))
    assert_allclose(markov(pandas_fit.model), markov(fit.model), atol=0.01)
    polars_fit = ix.fit_state_space(pl.DataFrame({"valve": U[:, 0]}), Y[:, 0].tolist())
    assert_allclose(markov(polars_fit.model), markov(fit.model), atol=1e-6)


def test_integrator_warns_unless_stable_is_set():
    y = lfilter([0, 1], np.poly([1, 0.5]), U[:, 0]) + 0.1 * draw_noise(1)
    with pytest.warns(ix.FitWarning, match="integrator"):
        fit = ix.fit_state_space(U, y)
    assert_allclose(fit.model.poles(), [1, 0.5], atol=0.01)
    constrained = ix.fit_state_space(U, y, stable=True)
    assert constrained.stable
    assert constrained.comparison.fit > 98


def test_unstable_plant_warns_unless_stable_is_set():
    x = lfilter([0, 1], [1, -0.5], U[:, 0])  # x⁺ = 1.1 x + u, under feedback.
    u, y = U[:, 0] - 0.6 * x, x + 0.05 * draw_noise(1)
    with pytest.warns(ix.FitWarning, match="unstable"):
        fit = ix.fit_state_space(u, y)
    assert_allclose(fit.model.poles(), [1.1], atol=0.01)
    with pytest.warns(ix.FitWarning, match="do not determine the gain|MAX_STEPS"):
        assert ix.fit_state_space(u, y, stable=True).stable


def test_drift_and_unrelated_noise_give_stable_models():
    with pytest.warns(ix.FitWarning, match="do not determine the gain"):
        assert ix.fit_state_space(U, draw_noise(1)).order == 0
    assert ix.fit_state_space(U, Y[:, 0] + 0.03 * draw_noise(1).cumsum()).stable


def test_single_sinusoid_gives_undetermined_status():
    u = np.sin(0.3 * np.arange(1100))
    with pytest.warns(ix.FitWarning, match="too few frequencies"):
        fit = ix.fit_state_space(u[100:], PLANT.simulate(u)[100:] + 0.1 * draw_noise(1))
    assert fit.status == ix.Status.UNDETERMINED


def test_fit_survives_pickle_round_trip(fit):
    copy = pickle.loads(pickle.dumps(fit))
    assert repr(copy) == repr(fit)
    assert_allclose(copy.covariance, fit.covariance)


def test_covariance_is_cached_per_instance_outside_the_pytree(fit, monkeypatch):
    fresh = jax.tree.map(lambda leaf: leaf, fit)
    structure, pickled = jax.tree.structure(fresh), pickle.dumps(fresh)
    spy = mock.Mock(wraps=state_space_fit.estimate_matrix_deviations)
    monkeypatch.setattr(state_space_fit, "estimate_matrix_deviations", spy)
    assert_allclose(fresh.covariance, fresh.covariance)
    assert spy.call_count == 1
    assert jax.tree.structure(fresh) == structure
    assert len(pickle.dumps(fresh)) == len(pickled)
    assert_allclose(dataclasses.replace(fresh).covariance, fresh.covariance)
    assert spy.call_count == 2


@pytest.mark.parametrize(
    ("u", "y", "options", "message"),
    [
        (U, Y[:-1], {}, "1000 rows and y 999"),
        ([U, U], Y, {}, "2 records and y 1"),
        (U.T, Y.T, {}, "down the rows"),
        (U[:4], Y[:4], {}, "too short"),
        (0 * U, Y, {}, "column 0 of u is constant"),
        (U, np.nan * Y, {}, "no values"),
        (U, np.inf * Y, {}, "infinity"),
        ([pd.Series(U[:, 0], name=name) for name in "ab"], [Y, Y], {}, "different names"),
        (None, Y, {"delay": 2}, "delay needs inputs"),
        (U, Y, {"noise": "innovation"}, "did you mean 'innovations'"),
        (U, Y, {"initial_state": "zero"}, "auto, estimate, steady"),
        (U, Y, {"outliers": "drop"}, "auto, keep"),
        (U, Y, {"order": 500}, "limits"),
        (U, Y, {"delay": [1, 2]}, "2 dead times"),
    ],
)
def test_invalid_arguments_raise_with_cause(u, y, options, message):
    with pytest.raises(ValueError, match=message):
        ix.fit_state_space(u, y, **options)


def test_tracing_raises_type_error():
    with pytest.raises(TypeError, match="use ident"):
        jax.jit(ix.fit_state_space)(U, Y)


def test_misfit_curve_matches_output_error():
    w = np.hstack([U, Y])
    curve = ix.misfit_curve(w, 1, lags=[1, 2], exact="inputs")
    assert curve.orders.tolist() == [1, 2]
    assert curve.misfits[1] == pytest.approx(minimize_output_error([w], 2))
    with pytest.raises(TypeError, match="either lags or orders"):
        ix.misfit_curve(w, 1)


@needs_data
@pytest.mark.slow
@IGNORE_GAIN_WARNING
@pytest.mark.parametrize(("name", "min_score"), [("dryer", 88), ("robot_arm", 95)])
def test_daisy_validation_fit_exceeds_threshold(name, min_score):
    fit, score = fit_and_validate(
        next(case for case in load_daisy_cases("oe") if case.name == name), 0.7
    )
    assert fit.stable
    assert score > min_score
