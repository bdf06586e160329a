"""What makes the cores fit for a GPU, as far as it can be seen without one."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter, tf2ss

import identax as ix
from benchmarks import jobs, sequential
from identax._jax.jaxprs import iterate_equations
from identax.api.design import design
from identax.api.fitting import parameter_fit as fit
from identax.inference import matrix_free as large
from identax.inference import training
from identax.numerics.linalg import orthonormalize
from identax.prediction_error import estimator, uncertainty
from identax.structural import trials
from tests.helpers import assert_lowers_for_cuda

TRACEABLE = {
    name: job
    for family in (jobs.create_linear_jobs, jobs.create_nonlinear_jobs, jobs.create_rate_jobs)
    for name, job in family(50).items()
    if job.get_array
}
DECAY = ix.ODEModel.from_equations({"x": "-k*x"})
T = np.linspace(0, 3, 8)


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_batch_of_each_traceable_call_lowers_for_cuda(name):
    job = TRACEABLE[name]
    assert_lowers_for_cuda(jax.jit(jax.vmap(job.call)).trace(np.stack([job.data] * 2)))


class LoweredError(Exception):
    pass


def automatic():
    return ix.fit_state_space(*TRACEABLE["ident"].data.T, order=3)


def decay(**options):
    return ix.fit_ode(DECAY, T, np.exp(-T), x0={"x": 1}, start={"k": 1.1}, **options)


@pytest.mark.parametrize(
    ("module", "core", "call"),
    [
        (estimator, "maximize_likelihood", automatic),
        (uncertainty, "_linearize_errors", lambda: automatic().poles()),
        (fit, "compute_profile_interval", lambda: decay().interval("k")),
        (trials, "integrate_sensitivities", lambda: ix.identifiability(DECAY, method="serc")),
        (training, "_advance", lambda: decay(optimizer=optax.adam(0.1))),
    ],
)
def test_the_core_of_each_eager_call_lowers_for_cuda(module, core, call, monkeypatch):
    original = getattr(module, core)

    def lower(*args):
        assert_lowers_for_cuda(original.trace(*args))
        raise LoweredError

    monkeypatch.setattr(module, core, lower)
    # diffrax checks its arguments by callbacks, which would hide any of ours.
    monkeypatch.setattr("equinox._errors.EQX_ON_ERROR", "nan")
    with pytest.raises(LoweredError):
        call()


def test_design_lowers_for_cuda(monkeypatch):
    def lower(*args, original=design.build_descent):
        def descend(shares):
            assert_lowers_for_cuda(jax.jit(original(*args)).trace(shares))
            raise LoweredError

        return descend

    monkeypatch.setattr(design, "build_descent", lower)
    with pytest.raises(LoweredError):
        ix.design_experiment(DECAY, T, [1], [1], noise=0.1, bounds={"x": (0, 2)})


def test_a_very_large_fit_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(large, "MAX_JACOBIAN_ENTRIES", 0)
    x = jobs.create_rate_jobs(30)["fit_rates"].data
    assert_lowers_for_cuda(jax.jit(lambda x: ix.fit_rates(np.arange(30), x).rss).trace(x))


def test_a_batch_of_linear_fits_needs_no_call_for_each_member():
    job = TRACEABLE["ident"]
    found = list(iterate_equations(jax.make_jaxpr(job.call)(job.data).jaxpr))
    # cuSOLVER forms a Q, and an SVD beyond 32 × 32, for one matrix at a time.
    returned = [x.outvars for x in found if x.params.get("name") in ("qr", "_qr")]
    # One result is R, and of two the second is the reflectors' scales or R.
    assert {len(x) == 1 or x[1].aval.ndim < x[0].aval.ndim for x in returned} == {True}
    assert max(max(x.invars[0].aval.shape) for x in found if x.primitive.name == "svd") <= 32


@pytest.mark.parametrize("rank", [0, 2, 4])
def test_orthonormal_columns_are_lapacks(rank):
    matrix = np.random.default_rng(0).normal(size=(3, 6, 4)) * (np.arange(4) < rank)
    assert_allclose(jax.jit(orthonormalize)(matrix), orthonormalize(matrix), atol=1e-14)


@pytest.mark.parametrize("name", ["ident", "smooth", "reduce", "LinearModel.simulate"])
def test_sequential_steps_grow_no_faster_than_a_square_root(name):
    few, many = (
        sequential.count_sequential_operations(jobs.create_linear_jobs(size)[name])
        for size in (4000, 400_000)
    )
    assert many < 10 * few


@pytest.mark.parametrize("poles", [[0.9, -0.5], [1, 0.999], [1.0002], [0.9995] * 3])
def test_long_simulations_are_linked_in_groups(poles):
    b, a = np.eye(len(poles) + 1)[-1], np.poly(poles)
    records = [np.random.default_rng(0).normal(size=size) for size in (20_000, 700, 9000)]
    for u, y in zip(records, ix.LinearModel(*tf2ss([1], a)).simulate(records), strict=True):
        expected = lfilter(b, a, u)
        assert_allclose(y, expected, atol=1e-6 * np.abs(expected).max())
