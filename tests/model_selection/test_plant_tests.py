"""`fit_state_space` finds the plant, and not only a curve, in the tests that engineers run."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import chirp, lfilter

import identax as ix
from benchmarks.data import get_data_directory
from benchmarks.plant_experiments import (
    Channel,
    build_modal_plant,
    build_step,
    close_loop,
    discretize_plant,
    draw_binary,
    draw_plant_test,
)
from benchmarks.plant_tests import MAX_RELATIVE_ERROR, fit_plant_test
from tests.helpers import needs_data

RANDOM = np.random.default_rng(0)
NOISE, BINARY = RANDOM.normal(size=1000), draw_binary(RANDOM, 1000, 20)
RESPONSE = lfilter([0] * 6 + [0.1], [1, -0.95], BINARY) + 0.02 * NOISE


def assert_finds_lag(fit):
    assert (fit.undelayed.order, fit.delays) == (1, (5,))
    assert fit.model.dc_gain.item() == pytest.approx(2, abs=0.03)


@pytest.mark.parametrize("step_time", [10, 100])
def test_step_test_gives_gain_and_dead_time(step_time):
    u = build_step(1000, step_time)
    clean = 7 + discretize_plant([2], [60, 1], 20).simulate(u)
    fit = ix.fit_state_space(3 + u, clean + 0.02 * NOISE)
    assert fit.model.dc_gain.item() == pytest.approx(2, abs=0.03)
    assert fit.delays[0] == pytest.approx(20, abs=1)
    assert "steady" in repr(fit)
    assert_allclose(fit.model.simulate(3 + u, fit.initial_state), clean, atol=0.03)


@pytest.mark.parametrize("dead_time", [8, 25])
def test_ramp_gives_the_dead_time(dead_time):
    u = np.clip((np.arange(1000) - 100) / 80, 0, 1)
    fit = ix.fit_state_space(
        u, discretize_plant([2], [30, 1], dead_time).simulate(u) + 0.02 * NOISE
    )
    assert fit.undelayed.order == 1
    assert not fit.model.D.any()
    assert fit.delays[0] == pytest.approx(dead_time, abs=1)


def test_step_that_ends_early_warns_and_has_wide_bands():
    u = build_step(1000, 940)
    with pytest.warns(ix.FitWarning, match="do not determine the gain|integrator"):
        fit = ix.fit_state_space(u, discretize_plant([2], [200, 1]).simulate(u) + 0.02 * NOISE)
    band = fit.step_response(400)
    assert band.low[-1] < 2 * (1 - np.exp(-2)) < band.high[-1]


@pytest.mark.parametrize("value", [-999, 4, 1e30])
def test_outliers_are_left_out_marked_and_counted(value):
    y = pd.Series(RESPONSE, name="flow")
    y[[0, 300, 301, 700]] = value
    fit = ix.fit_state_space(BINARY, y)
    assert_finds_lag(fit)
    assert y.index[fit.outlier_mask].tolist() == [0, 300, 301, 700]
    assert "4 left out" in repr(fit)
    assert fit.comparison.fit > 97
    figure = fit.plot()
    assert_array_equal(figure.axes[0].lines[-1].get_xdata(), [0, 300, 301, 700])
    plt.close(figure)


def test_outliers_can_be_kept():
    y = RESPONSE + 1.0 * (np.arange(1000) == 500)
    assert ix.fit_state_space(BINARY, y).outlier_mask.sum() == 1
    assert not ix.fit_state_space(BINARY, y, outliers="keep").outlier_mask.any()


def test_response_to_single_pulses_is_not_an_outlier():
    u = 1.0 * (np.arange(1000) % 200 == 50)
    fit = ix.fit_state_space(u, lfilter([0, 1], [1, -0.3], u) + 0.005 * NOISE)
    assert not fit.outlier_mask.any()
    assert_allclose(fit.model.poles(), [0.3], atol=0.01)


def test_drift_is_not_part_of_the_plant():
    fit = ix.fit_state_space(BINARY, RESPONSE + 0.004 * np.arange(1000), dt=2)
    assert_finds_lag(fit)
    assert fit.drift.item() == pytest.approx(0.002, rel=0.01)


def test_random_walk_is_not_part_of_the_plant():
    walk = 0.01 * np.random.default_rng(1).normal(size=1000).cumsum()
    fit = ix.fit_state_space(BINARY, RESPONSE + walk)
    assert fit.model.dc_gain.item() == pytest.approx(2, abs=0.06)
    assert np.abs(fit.noise_model.poles()).max() > 0.98


def test_closed_loop_is_detected_and_gives_the_plant():
    plant = Channel([(np.array([0, 0.1]), np.array([1, -0.9]))])
    u, y, _ = close_loop(plant, BINARY, lfilter([0.03], [1, -0.95], NOISE))
    fit = ix.fit_state_space(u, y)
    assert fit.feedback_detected
    assert not fit.model.D.any()
    assert fit.model.dc_gain.item() == pytest.approx(1, abs=0.08)
    with pytest.warns(ix.FitWarning, match="feed back"):
        ix.fit_state_space(u, y, noise="output_error")
    assert not ix.fit_state_space(BINARY, RESPONSE).feedback_detected


def test_early_step_is_not_feedback():
    u = build_step(1000, 5)
    fit = ix.fit_state_space(u, lfilter([0] * 6 + [0.1], [1, -0.95], u) + 0.02 * NOISE)
    assert not fit.feedback_detected


def test_noisy_input_measurement_keeps_the_feedthrough():
    smooth = lfilter([0.3], [1, -0.95], np.random.default_rng(1).normal(size=1000))
    y = lfilter([1, -0.7], [1, -0.8], smooth) + 0.02 * NOISE
    fit = ix.fit_state_space(smooth + 0.1 * np.random.default_rng(2).normal(size=1000), y)
    assert fit.model.step_response(1).item() > 0.5


def test_chirp_gives_the_dead_time():
    u = chirp(np.arange(1000), 0.001, 1000, 0.1)
    assert_finds_lag(ix.fit_state_space(u, lfilter([0] * 6 + [0.1], [1, -0.95], u) + 0.02 * NOISE))


def test_strictly_proper_plant_gets_no_feedthrough_unless_requested():
    plant = discretize_plant([0.01, 2e-4], np.poly([-0.005, -0.04]))
    u = np.random.default_rng(1).normal(size=1000)
    y = plant.simulate(u) + 0.001 * NOISE
    fit = ix.fit_state_space(u, y)
    assert not fit.model.D.any()
    assert np.abs(fit.model.zeros()).max() < 1
    assert ix.fit_state_space(u, y, feedthrough=True).model.D.all()


def test_initial_state_keyword_fixes_the_choice():
    u = build_step(1000, 100)
    y = discretize_plant([2], [60, 1]).simulate(u) + 0.02 * NOISE
    assert "estimated" in repr(ix.fit_state_space(u, y, initial_state="estimate"))
    transient = y + 0.9 ** np.arange(1000)
    assert "estimated" in repr(ix.fit_state_space(u, transient, 2, noise="output_error"))
    forced = ix.fit_state_space(u, transient, 1, noise="output_error", initial_state="steady")
    assert np.ptp(forced.model.simulate(u, forced.initial_state)[:100]) < 1e-9


@pytest.mark.slow
def test_noise_free_data_with_missing_inputs_give_the_exact_plant():
    u = np.random.default_rng(1).normal(size=1000)
    y = lfilter([0, 1], [1, -0.8], u)
    fit = ix.fit_state_space(np.where(NOISE > 1.3, np.nan, u), y)
    assert_allclose([*fit.model.poles(), fit.model.dc_gain.item()], [0.8, 5], atol=1e-5)


@pytest.mark.slow
def test_oversampled_modes_are_all_found():
    frequencies = 2 * np.pi * np.array([2, 5.5, 6.1, 13, 21]) / 500
    plant = build_modal_plant(frequencies, np.linspace(0.005, 0.01, 5), np.ones(5))
    u, noise = np.random.default_rng(0).normal(size=(2, 30_000))
    y = plant.simulate(u)
    fit = ix.fit_state_space(u, y + 0.1 * y.std() * noise)
    assert_allclose(np.sort(np.angle(fit.model.poles()))[5:], frequencies, rtol=1e-3)
    assert fit.comparison.fit == pytest.approx(90, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "several steps",
        "staircases",
        "running",
        "sentinels",
        "input sentinels",
        "load step",
        "quantized",
        "inverse response",
        "high order",
        "relay",
    ],
)
def test_step_response_of_a_random_plant_test(kind):
    assert fit_plant_test(draw_plant_test(kind, 100)).relative_error < MAX_RELATIVE_ERROR


@pytest.fixture(scope="module", params=["tclab_mimo_a", "tclab_mimo_b"])
def heater_test(request):
    path = get_data_directory("plants") / f"{request.param}.csv"
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    u, y = table[:, 1:3], table[:, 3:5]
    with pytest.warns(ix.FitWarning, match="do not determine the gain"):
        fits = [ix.fit_state_space(u, y + size * NOISE[: len(y), None]) for size in (0, 1e-12)]
    return request.param, *fits


@needs_data
@pytest.mark.slow
def test_heater_model_is_stable_and_insensitive_to_rounding(heater_test):
    _, fit, perturbed = heater_test
    assert fit.stable
    assert perturbed.order == fit.order
    assert_allclose(perturbed.model.dc_gain, fit.model.dc_gain, rtol=1e-4)


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("heater", [0, 1])
@pytest.mark.parametrize("sensor", [0, 1])
def test_each_heater_raises_each_temperature(heater_test, sensor, heater, request):
    name, fit, _ = heater_test
    if (name, sensor, heater) == ("tclab_mimo_a", 0, 1):
        request.applymarker(pytest.mark.xfail(strict=True, reason="this gain is fitted as -0.03"))
    assert fit.model.dc_gain[sensor, heater] > 0
