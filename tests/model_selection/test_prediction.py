"""The noise model of a `StateSpaceFit`, and its predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are
from scipy.signal import dlsim, lfilter

import identax as ix

A, B, C = np.array([[0.8, 0.3], [-0.3, 0.8]]), np.array([[1], [0.5]]), np.array([[1, -0.4]])
U, PROCESS_NOISE, SENSOR_NOISE = np.random.default_rng(0).normal(size=(3, 1000))
Y = 5 + dlsim((A, B, C, 0, 1), U + 0.3 * PROCESS_NOISE)[1][:, 0] + 0.2 * SENSOR_NOISE


@pytest.fixture(scope="module")
def fit():
    return ix.fit_state_space(U, Y, 2, noise="innovations")


def test_gain_and_variance_match_the_riccati_equation(fit):
    P = solve_discrete_are(A.T, C.T, 0.09 * B @ B.T, 0.04)
    variance = C @ P @ C.T + 0.04
    expected = np.poly(A - A @ P @ C.T / variance @ C)
    assert_allclose(np.poly(fit.model.A - fit.kalman_gain @ fit.model.C), expected, atol=0.08)
    assert_allclose(fit.innovation_covariance, variance, rtol=0.1)
    assert_allclose(fit.noise_model.B, fit.kalman_gain)


@pytest.mark.parametrize("horizon", [1, 7])
def test_prediction_matches_the_recursion(fit, horizon):
    (A, B, C, D), (u0, y0) = map(np.asarray, fit.model.state_space), np.asarray(fit.model.offset)
    u, x, expected = U - u0, np.zeros(2), np.zeros(200)
    for t in range(200 - horizon):
        ahead = x
        for k in range(horizon - 1):
            ahead = A @ ahead + B[:, 0] * u[t + k]
        expected[t + horizon - 1] = y0 + C[0] @ ahead + D.item() * u[t + horizon - 1]
        error = Y[t] - y0 - C[0] @ x - D.item() * u[t]
        x = A @ x + B[:, 0] * u[t] + fit.kalman_gain[:, 0] * error
    assert_allclose(fit.predict(U, Y, horizon)[100:190], expected[100:190], atol=1e-7)


def test_prediction_uses_no_output_within_the_horizon(fit):
    changed = pd.Series(Y + (np.arange(1000) >= 500))
    difference = fit.predict(U, changed, horizon=10) - fit.predict(U, Y, horizon=10)
    assert np.flatnonzero(np.abs(difference) > 1e-12)[0] == 510


def test_score_falls_with_the_horizon_to_that_of_the_simulation(fit):
    results = [ix.compare(fit, U, Y, horizon=horizon) for horizon in (1, 3, 200, None)]
    assert results[0].fit > results[1].fit > results[2].fit
    assert results[2].fit == pytest.approx(results[3].fit, abs=0.3)
    assert results[0].whiteness().passed
    with pytest.raises(TypeError, match="needs a model of the noise"):
        ix.compare(fit.model, U, Y, horizon=1)
    with pytest.raises(ValueError, match="horizon"):
        fit.predict(U, Y, horizon=0)


def test_output_error_has_no_gain():
    fit = ix.fit_state_space(U, Y, 2, noise="output_error")
    assert fit.kalman_gain.tolist() == [[0], [0]]
    exact = ix.ident(np.column_stack([U, Y]), 1, 2, exact="inputs", offset=True)
    assert_allclose(fit.model.poles(), exact.model.poles(), atol=0.01)


def test_output_only_fit_gives_the_damping():
    pole = np.exp(0.5 * (-0.02 + 1j * np.sqrt(1 - 0.02**2)))
    y = lfilter([1], np.poly([pole, pole.conj()]), PROCESS_NOISE) + SENSOR_NOISE
    fit = ix.fit_state_space(None, y)
    band = fit.band(lambda model: -np.cos(np.angle(np.log(model.poles()[0]))))
    assert fit.order == 2
    assert abs(band.value - 0.02) < 3 * band.std_error < 0.035
    assert ix.compare(fit, None, y, horizon=1).whiteness().passed
    assert "innovations form" in repr(fit)


def test_bootstrap_keeps_the_stability_constraint():
    y = lfilter([0, 1], [1, -1.0005], U) + SENSOR_NOISE
    with pytest.warns(ix.FitWarning, match="do not determine the gain"):
        fit = ix.fit_state_space(U, y, 1, noise="output_error", stable=True)
    fits = ix.bootstrap(fit, 20)
    assert np.abs(fits.model.poles()).max() < 1
    assert fits[3].stable
    assert len(fits.to_frame()) == 20
