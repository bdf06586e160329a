"""Confidence bands of a `StateSpaceFit`, and their plots."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import identax as ix
from benchmarks.data import simulate_experiment

PLANT = ix.LinearModel([[0.8, 0.3], [-0.3, 0.8]], [1, 0.5], [1, -0.4], 0.6)


@pytest.mark.slow
@pytest.mark.parametrize(("noise_pole", "draw_count"), [(0, 100), (0.8, 60)])
def test_standard_errors_match_monte_carlo_deviations(noise_pole, draw_count):
    def compute_bands(fit):
        return [fit.step_response(15), *fit.frequency_response([0.1, 2]), fit.poles(), fit.zeros()]

    fits = [
        ix.fit_state_space(*simulate_experiment(PLANT, 1000, seed, 0.1, noise_pole), 2)
        for seed in range(draw_count)
    ]
    for draws in zip(*map(compute_bands, fits), strict=True):
        value, error, *_ = map(np.real, zip(*draws, strict=True))
        assert_allclose(np.std(value, axis=0), np.mean(error, axis=0), rtol=0.3)
    entries = [np.block([[f.model.A, f.model.B], [f.model.C, f.model.D]]).ravel() for f in fits]
    variances = np.mean([np.diag(fit.covariance) for fit in fits], axis=0)
    assert_allclose(np.var(entries, axis=0), variances, rtol=0.6, atol=1e-20)


def test_band_of_dc_gain_matches_final_step_response():
    fit = ix.fit_state_space(*simulate_experiment(PLANT, 1000, 0), dt=0.5)
    gain = fit.band(lambda model: model.frequency_response(0.0).real)
    assert_allclose(np.ravel(gain), np.array(fit.step_response(300))[:, -1].ravel(), rtol=1e-6)
    for method in fit.poles, fit.zeros, fit.step_response, fit.plot_bode, fit.plot_poles:
        with pytest.raises(ValueError, match="between 0 and 1"):
            method(level=95)


def test_plots_show_names_as_plain_text():
    u, y = simulate_experiment(PLANT, 1000, 0)
    y[100:130] = np.nan
    fit = ix.fit_state_space(pd.DataFrame({"$\\in$": u[:, 0]}), pd.DataFrame({"$\\o$": y[:, 0]}))
    labeled_figures = [
        fit.plot(),
        fit.plot_step(),
        fit.plot_bode(),
        fit.comparison.plot_residuals(),
    ]
    for figure in [*labeled_figures, fit.plot_poles(), fit.curve.plot()]:
        figure.canvas.draw()
    assert all("$\\o$" in figure.axes[0].get_ylabel() for figure in labeled_figures)
    assert "gap" in [text.get_text() for text in labeled_figures[0].legends[0].get_texts()]
    assert_allclose(
        labeled_figures[1].axes[0].lines[0].get_ydata(), fit.step_response().value.ravel()
    )
    plt.close("all")


@pytest.mark.parametrize(("input_count", "delay"), [(1, 12), (2, [9, 0])])
def test_band_of_roots_with_a_dead_time_matches_the_undelayed_roots(input_count, delay):
    random = np.random.default_rng(0)
    u = random.normal(size=(1000, input_count))
    shifted = sum(map(np.roll, u.T, np.ravel(delay)))
    y = PLANT.simulate(shifted) + 0.1 * random.normal(size=1000)
    fit = ix.fit_state_space(u, y, 2, delay=delay)
    poles = np.array(fit.band(lambda model: model.poles()))
    assert_allclose(poles[:, :2], fit.poles(), rtol=1e-5)
    assert_allclose(poles[:, 2:], 0, atol=1e-12)
    assert_allclose(fit.band(lambda m: m.step_response(30)), fit.step_response(30), atol=1e-8)
    assert np.isfinite(fit.band(lambda model: model.kernel)).all()
    if input_count == 1:
        assert_allclose(fit.band(lambda model: model.zeros()), fit.zeros(), rtol=1e-5)
    for method in fit.step_response, fit.plot_step:
        with pytest.raises(ValueError, match="at most 10,000,000"):
            method(10**9)
