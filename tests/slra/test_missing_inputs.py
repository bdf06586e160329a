"""Missing samples of exact inputs, which their neighbors constrain."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.signal import lfilter

import identax as ix
from benchmarks.data import load_daisy_cases
from identax.data.input_prior import compute_input_prior
from tests.helpers import needs_data, respond
from tests.slra.test_transformations import check_derivative, compute_fit_checksum

SAMPLE_COUNT = 300
# Fits without a prior use this length, whose compiled program other tests share.
SHORT_SAMPLE_COUNT = 120
POLES, NUMERATOR, GAIN = [0.6, 0.9], [0, 0.03, 0.01], 1.0
OPTIONS = {"inputs": 1, "lag": 2, "exact": "inputs"}


def generate_input(kind, rng):
    noise = rng.normal(size=SAMPLE_COUNT)
    return {
        "white": noise,
        "autoregressive": lfilter([1], [1, -0.9], noise),
        "smooth": lfilter([1], np.poly([0.8] * 3), noise),
        "steps": np.repeat(noise[:6], SAMPLE_COUNT // 6),
    }[kind]


def simulate_record(kind, seed=0, missing_fraction=0.2, noise=0.0, noise_pole=0.0):
    """Return a record with missing inputs, and the complete record."""
    rng = np.random.default_rng(seed)
    u = generate_input(kind, rng)
    u /= u.std()
    y = lfilter(NUMERATOR, np.poly(POLES), u)
    disturbance = lfilter([1], [1, -noise_pole], rng.normal(size=SAMPLE_COUNT))
    complete = np.column_stack([u, y + noise * y.std() * disturbance / disturbance.std()])
    incomplete = complete.copy()
    incomplete[rng.uniform(size=SAMPLE_COUNT) < missing_fraction, 0] = np.nan
    return incomplete, complete


def compute_gain(model):
    input_sum, output_sum = np.asarray(model.kernel).sum(axis=(0, 1))
    return -input_sum / output_sum


W, _ = simulate_record("steps", noise=0.03, noise_pole=0.9)


@pytest.mark.parametrize("missing_fraction", [0.1, 0.6])
@pytest.mark.parametrize("kind", ["white", "autoregressive", "smooth", "steps"])
def test_noise_free_data_give_exact_model(kind, missing_fraction):
    for seed in range(3):
        w, _ = simulate_record(kind, seed, missing_fraction)
        fit = ix.ident(w[:SHORT_SAMPLE_COUNT] if kind == "white" else w, **OPTIONS)
        assert fit.misfit < 1e-10
        assert_allclose(np.sort(fit.model.poles()), POLES, atol=1e-8)
        assert_allclose(compute_gain(fit.model), GAIN, atol=1e-8)


def test_noise_free_data_are_exact_if_gaps_contain_every_jump_and_a_pulse():
    u = generate_input("steps", np.random.default_rng(0))
    u[120] += 10
    complete = np.column_stack([u, lfilter(NUMERATOR, np.poly(POLES), u)])
    w = complete.copy()
    w[[50, 100, 120, 150, 200, 250], 0] = np.nan
    fit = ix.ident(w, **OPTIONS)
    assert_allclose(np.sort(fit.model.poles()), POLES, atol=1e-8)
    assert_allclose(fit.trajectory, complete, atol=1e-8)
    assert ix.misfit(fit.model, w, exact="inputs") < 1e-10


def test_missing_slow_input_does_not_absorb_disturbance():
    for seed in range(8):
        w, complete = simulate_record("steps", seed, noise=0.03, noise_pole=0.9)
        fit = ix.ident(w, **OPTIONS)
        assert_allclose(compute_gain(fit.model), GAIN, atol=0.04)
        # The disturbance alone moves this pole by 0.016 in one of the complete records.
        assert_allclose(np.abs(fit.model.poles()).max(), max(POLES), atol=0.03)
        # Unconstrained inputs have errors of 0.2 to 0.4.
        assert np.std(fit.trajectory[:, 0] - complete[:, 0]) < 0.15


@pytest.mark.slow
def test_white_output_noise_gives_accurate_mean_gain_and_dominant_pole():
    records = [simulate_record("autoregressive", seed, noise=0.05)[0] for seed in range(10)]
    models = [ix.ident(w, **OPTIONS).model for w in records]
    assert_allclose(np.mean([compute_gain(model) for model in models]), GAIN, atol=0.02)
    assert_allclose(np.mean([np.abs(model.poles()).max() for model in models]), 0.9, atol=0.005)


@pytest.mark.slow
def test_misfit_agrees_with_direct_minimization():
    model = ix.ident(W, **OPTIONS).model
    system = tuple(map(np.asarray, (model.A, model.B, model.C, model.D)))
    weights, is_missing = np.array([[np.inf, 1]]), np.isnan(W[:, 0])
    prior = compute_input_prior(W, weights, weights == 0, (SAMPLE_COUNT,), (0,))
    prior_std = prior.precision[is_missing, 0] ** -0.5

    def simulate_output(unknowns):
        u = np.where(is_missing, prior.mean[:, 0], W[:, 0])
        u[is_missing] += prior_std * unknowns[2:]
        return respond(system, u[:, None], unknowns[:2])[:, 1]

    zeros = np.zeros(2 + is_missing.sum())
    baseline = simulate_output(zeros)
    basis = np.column_stack([simulate_output(unit) - baseline for unit in np.eye(len(zeros))])

    def compute_log_cost(unknowns):
        errors = baseline + basis @ unknowns - W[:, 1]
        deviations, error_sum = np.r_[0, 0, unknowns[2:]], errors @ errors
        gradient = 2 * (errors @ basis / error_sum + deviations / SAMPLE_COUNT)
        return np.log(error_sum) + deviations @ deviations / SAMPLE_COUNT, gradient

    optimum = minimize(compute_log_cost, zeros, jac=True, tol=1e-10)
    assert_allclose(ix.misfit(model, W, exact="inputs"), np.exp(optimum.fun / 2), rtol=1e-9)
    smoothed = ix.smooth(model, W, exact="inputs")
    assert_allclose(smoothed[:, 1], baseline + basis @ optimum.x, atol=1e-6)


def test_fit_agrees_with_misfit_and_smooth():
    fit = ix.ident(W, **OPTIONS)
    assert_allclose(ix.misfit(fit.model, W, exact="inputs"), fit.misfit, rtol=1e-10)
    assert_allclose(ix.smooth(fit.model, W, exact="inputs"), fit.trajectory, atol=1e-8)
    is_observed = ~np.isnan(W[:, 0])
    assert_array_equal(fit.trajectory[is_observed, 0], W[is_observed, 0])
    assert not fit.undetermined.any()


def test_interior_of_long_gap_is_undetermined():
    _, w = simulate_record("autoregressive", noise=0.02)
    w[100:180], w[250, 0] = np.nan, np.nan
    undetermined = ix.ident(w, **OPTIONS).undetermined
    assert undetermined[125:155].all()
    assert not undetermined[180:].any()


def test_zero_weight_leaves_missing_input_unconstrained():
    w = W[:SHORT_SAMPLE_COUNT]
    entry_weights = np.where(np.isnan(w), 0, [np.inf, 1])
    # A finite value with zero weight is a free unknown that involves no prior.
    expected = ix.ident(np.nan_to_num(w), 1, 2, weights=entry_weights)
    for options in (
        {"weights": entry_weights},
        {"exact": "inputs", "weights": [0, 1]},
        {"exact": "inputs", "weights": np.isfinite(w).astype(float)},
    ):
        assert_array_equal(ix.ident(w, 1, 2, **options).model.kernel, expected.model.kernel)


@pytest.mark.parametrize("units", [(1e-7, 1e5), (1e8, 1e-3)])
def test_fit_is_invariant_to_units_and_to_scale_of_weights(units):
    expected, actual = ix.ident(W, **OPTIONS), ix.ident(W * units, weights=100, **OPTIONS)
    assert_allclose(actual.misfit, 10 * units[1] * expected.misfit, rtol=1e-9)
    assert_allclose(actual.trajectory / units, expected.trajectory, atol=1e-6)
    assert_allclose(actual.model.poles(), expected.model.poles(), atol=1e-6)


def test_skipped_rows_of_frame_are_equivalent_to_nan():
    frame = pd.DataFrame(W, index=0.5 * np.arange(SAMPLE_COUNT)).iloc[4:-4].dropna()
    expected = frame.reindex(np.arange(frame.index[0], frame.index[-1] + 0.1, 0.5)).to_numpy()
    fit = ix.ident(frame, weights=np.ones(frame.shape), **OPTIONS)
    assert_allclose(fit.misfit, ix.ident(expected, **OPTIONS).misfit, rtol=1e-10)


@pytest.mark.slow
def test_vmap_and_sweep_agree_with_eager_calls():
    batch = np.array([W, *simulate_record("smooth", noise=0.02), simulate_record("steps")[0]])

    def fit_record(w):
        return ix.ident(w, offset=True, **OPTIONS)

    for fits in (jax.jit(jax.vmap(fit_record))(batch), ix.sweep(fit_record, batch)):
        for index, expected in enumerate(map(fit_record, batch)):
            assert_allclose(fits.misfit[index], expected.misfit, rtol=1e-9, atol=1e-11)
            assert_allclose(fits.trajectory[index], expected.trajectory, atol=1e-6)
            assert_array_equal(fits.undetermined[index], expected.undetermined)


@pytest.mark.slow
def test_derivatives_of_fit():
    w, _ = simulate_record("autoregressive", noise=0.05)
    check_derivative(
        lambda w: compute_fit_checksum(ix.ident(w, offset=True, **OPTIONS)), (w,), forward=False
    )


@pytest.mark.slow
def test_derivatives_of_misfit_and_smooth():
    w, _ = simulate_record("autoregressive", noise=0.05)

    def compute_loss(kernel, w):
        model = ix.LinearModel.from_kernel(kernel)
        return ix.misfit(model, w, exact="inputs") + ix.smooth(model, w, exact="inputs").mean()

    kernel = 100 * np.asarray(ix.ident(w, **OPTIONS).model.kernel)
    check_derivative(compute_loss, (kernel, w), forward=False)


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("missing_fraction", [0.1, 0.2])
def test_heating_system_model_fits_complete_record(missing_fraction):
    case = next(case for case in load_daisy_cases("oe") if case.name == "heating_system")
    complete_fit = ix.ident(case.w, **case.options)
    for seed in range(5):
        w = case.w.copy()
        w[np.random.default_rng(seed).uniform(size=len(w)) < missing_fraction, 0] = np.nan
        model = ix.ident(w, **case.options).model
        assert ix.misfit(model, case.w, exact="inputs") < 1.15 * complete_fit.misfit
        assert_allclose(compute_gain(model), compute_gain(complete_fit.model), rtol=0.05)
