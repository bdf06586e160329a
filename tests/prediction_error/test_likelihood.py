"""The prediction errors and their Jacobian, against dense Gaussian algebra and differences."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

import identax as ix
from identax.lti.kalman import (
    InnovationsModel,
    SamplePattern,
    compute_kalman_gains,
    compute_square_root_gains,
    run_kalman_predictor,
)
from identax.lti.modal import (
    Mode,
    assemble_modes,
    build_dense_matrix,
    build_sections,
    decompose_system,
)
from identax.prediction_error.estimator import Estimator, EstimatorOptions
from identax.prediction_error.likelihood import Filter, linearize_errors
from identax.prediction_error.parameters import Dimensions, Predictor, pack_parameters
from identax.prediction_error.records import Records
from identax.prediction_error.structure import Start, Structure
from tests.helpers import markov


@pytest.mark.parametrize(
    ("compute_gains", "exponent"), [(compute_kalman_gains, 1), (compute_square_root_gains, 0.5)]
)
def test_kalman_likelihood_matches_the_joint_density_with_missing_values(compute_gains, exponent):
    random, count = np.random.default_rng(0), 12
    A, B, C, D, K = (0.5 * random.normal(size=(2, 2)) for _ in range(5))
    covariance, initial_covariance = np.array([[1, 0.4], [0.4, 0.5]]), np.diag([2.0, 3])
    u, y = random.normal(size=(2, count, 2))
    is_observed, variances = (
        random.random((count, 2)) < 0.7,
        0.5 * (random.random((count, 2)) < 0.3),
    )

    powers = [np.linalg.matrix_power(A, k) for k in range(count)]

    def build_toeplitz(B, D):
        blocks = [D, *(C @ power @ B for power in powers)]
        return np.block([[blocks[i - j] * (i >= j) for j in range(count)] for i in range(count)])

    free, forced, noise = (
        np.vstack([C @ x for x in powers]),
        build_toeplitz(B, D),
        build_toeplitz(K, np.eye(2)),
    )
    joint = free @ initial_covariance @ free.T + forced * variances.ravel() @ forced.T
    joint += noise @ block_diag(*[covariance] * count) @ noise.T
    rows = is_observed.ravel()
    expected = multivariate_normal((forced @ u.ravel())[rows], joint[rows][:, rows]).logpdf(
        y[is_observed]
    )

    @jax.jit
    def run_filter(model, pattern, initial_states, initial_covariances):
        gains = compute_gains(model, pattern, initial_covariances)
        prediction = run_kalman_predictor(model, gains, pattern, u, y, initial_states)
        return gains.whitening, prediction.whitened_errors

    pattern = SamplePattern(is_observed, variances, np.arange(count) == 0, np.zeros(count, int))
    model = InnovationsModel(A, B, C, D, K, covariance)
    whitening, errors = map(
        np.asarray,
        run_filter(model, pattern, np.zeros((1, 2)), initial_covariance[None] ** exponent),
    )
    log_scales = np.log(
        np.abs(whitening.diagonal(axis1=1, axis2=2))[is_observed] / np.sqrt(2 * np.pi)
    )
    assert log_scales.sum() - np.sum(errors**2) / 2 == pytest.approx(expected)


def test_sparse_jacobian_matches_differences_and_the_exact_filter():
    random = np.random.default_rng(0)
    u, y = random.normal(size=(2, 40, 2))
    records = Records(u, 0 * u, y, y, random.random((40, 2)) < 0.8, np.array([25, 15]))
    predictor = Predictor.create_static(
        Structure((2, 0, 0, 1), (True, True), Start.FIRST), 2, 0.99, 2
    )
    modes = [
        Mode(A, np.ones((len(A), 5)), np.eye(2, len(A)))
        for A in (np.array([[0.5, 1], [-0.1, 0.5]]), np.array([[0.2]]))
    ]
    predictor = predictor.replace_modes(modes, 2)
    sizes = Dimensions.from_parameters(predictor.parameters)
    vector, direction = random.uniform(-0.6, 0.6, (2, sizes.size))
    sizes.unpack_vector(vector).log_variances[:] = sizes.unpack_vector(direction).log_variances[
        :
    ] = 0
    model = Estimator(records, False, EstimatorOptions()).build_error_model(predictor)
    linearize = jax.jit(linearize_errors, static_argnums=2)

    def linearize_at_step(step, kind=Filter.DISTURBANCE):
        return jax.device_get(
            linearize(sizes.unpack_vector(vector + step * direction), model, kind)
        )

    errors, columns, indices = linearize_at_step(0)
    assert_allclose(
        linearize_at_step(0, Filter.EXACT).errors.residuals, errors.residuals, atol=1e-12
    )
    blocks = direction[sizes.shared_count :].reshape(2, -1)[model.records.pattern.record_indices]
    row_directions = np.hstack([np.tile(direction[: sizes.shared_count], (len(blocks), 1)), blocks])
    difference = (
        linearize_at_step(1e-6).errors.residuals - linearize_at_step(-1e-6).errors.residuals
    ) / 2e-6
    assert_allclose(np.sum(columns * row_directions[:, indices], axis=2), difference, atol=1e-6)
    assert_allclose(pack_parameters(sizes.unpack_vector(vector)), vector)


@given(st.integers(0, 1000), st.integers(1, 3))
def test_sections_keep_the_impulse_response(seed, output_count):
    random = np.random.default_rng(seed)
    A, B, C = (random.normal(size=shape) for shape in [(5, 5), (5, 1), (output_count, 5)])
    A *= 0.98 / np.abs(np.linalg.eigvals(A)).max()
    system = assemble_modes(decompose_system(A, B, C), (output_count, 1), 3, 0.99)
    sections = build_sections(system.reflections, system.layout.is_coupled, 0.99, np)
    modal = build_dense_matrix(sections), system.B.reshape(6, 1), system.C.reshape(-1, 6)
    assert_allclose(markov(ix.LinearModel(*modal)), markov(ix.LinearModel(A, B, C)), atol=1e-8)
