"""Predictions from an unknown initial state."""

import numpy as np
from scipy.linalg import block_diag

from identax.lti.kalman import InnovationsModel
from identax.lti.prediction import predict_outputs


def test_many_close_modes_with_little_noise_are_predicted():
    """The first samples determine the initial state to very different accuracies."""
    random, noise = np.random.default_rng(0), 1e-8
    poles = 0.995 * np.exp(1j * np.linspace(0.1, 0.5, 10))
    A = block_diag(*([[z.real, z.imag], [-z.imag, z.real]] for z in poles))
    B, C = random.normal(size=(20, 1)), random.normal(size=(1, 20))
    u, state, y = random.normal(size=(300, 1)), random.normal(size=20), np.zeros((300, 1))
    for time, inputs in enumerate(u):
        y[time], state = C @ state + noise * random.normal(), A @ state + B @ inputs
    model = InnovationsModel(A, B, C, np.zeros((1, 1)), 0 * B, noise**2 * np.eye(1))
    predicted = predict_outputs(model, u, 0 * u, y, (300,), 1, y.std(axis=0))
    assert np.abs(predicted - y)[150:].max() < 100 * noise
