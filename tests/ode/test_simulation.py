import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import identax as ix
from identax._jax.jaxprs import iterate_equations
from tests.helpers import assert_lowers_for_cuda

equations = ix.ODEModel.from_equations
LAG = equations({"x": "u - k*x"}, {"y": "2*x + u"}, ["u"])
LAG_AS_RATE = equations({"x": "(k - u)*x"}, None, ["u"])
T = np.linspace(0, 10, 11)


def test_a_stiff_system_and_its_sensitivities_match_scipy():
    robertson = ix.ODEModel.from_scheme("A -> B : a; 2 B -> B + C : b; B + C -> A + C : c")
    t, p = np.logspace(-3, 5, 9), np.array([0.04, 3e7, 1e4])

    def solve_reference(p):
        def compute_rates(t, x):
            a, b, c = p[0] * x[0], p[1] * x[1] ** 2, p[2] * x[1] * x[2]
            return [c - a, a - b - c, b]

        return solve_ivp(
            compute_rates, (0, t[-1]), [1, 0, 0], "LSODA", t, rtol=1e-12, atol=1e-20
        ).y.T

    result = ix.sensitivities(robertson, t, {"A": 1}, p)
    assert_allclose(result.trajectory.states, solve_reference(p), rtol=1e-7)
    step = 1e-4 * p * [1, -2, 3]
    assert_allclose(
        result.states[..., 3:] @ step,
        (solve_reference(p + step) - solve_reference(p - step)) / 2,
        rtol=1e-4,
    )


def test_sensitivities_from_rest():
    result = ix.sensitivities(LAG, T, [0], [5], 0)
    assert_allclose(result.outputs[:, 0, 0], 2 * np.exp(-5 * T), atol=1e-9)
    derivative = jax.grad(lambda x0: ix.simulate(LAG, T, [x0], [5], 0)["x"][1])(0.0)
    assert derivative == pytest.approx(np.exp(-5), rel=1e-8)


def test_sensitivities_of_a_square_root_at_zero():
    tank = equations({"h": "1 - a*sqrt(h)"})
    # With r = a√h, the time to fill is −2 (r + log(1 − r)) / a².
    t = -2 * (0.5 + np.log(0.5))
    result = ix.sensitivities(tank, [t], [0], [1])
    assert result.trajectory["h"][0] == pytest.approx(0.25)
    assert result.states[0, 0, 1] == pytest.approx(t - 0.5)


@given(st.integers(-9, 9), st.integers(-9, 9))
def test_results_are_invariant_to_units(time, amount):
    time, amount = 10.0**time, 10.0**amount
    result = ix.sensitivities(LAG, time * T, [0], [2 / time], amount / time * (T >= 3))
    since = np.maximum(T - 3, 0)
    x = (1 - np.exp(-2 * since)) / 2
    assert_allclose(result.trajectory["x"] / amount, x, atol=1e-9)
    assert_allclose(
        result.states[:, 0, 1] / amount / time, (since * np.exp(-2 * since) - x) / 2, atol=1e-9
    )


def test_a_small_state_has_the_same_relative_accuracy_as_a_large_one():
    model = equations({"big": "0", "small": "1e-9*cos(2000*t)"})
    assert_allclose(
        ix.simulate(model, T[:4], [1e9, 0])["small"], 5e-13 * np.sin(2000 * T[:4]), atol=1e-19
    )


def test_a_pulse_between_samples_is_not_missed():
    for width, options in (0.02, {}), (1e-6, {"u_times": [5, 5 + 1e-6]}):
        trajectory = ix.simulate(
            LAG,
            [10],
            [0],
            [0],
            lambda t, w=width: jnp.where((t > 5) & (t < 5 + w), 1, 0),
            **options,
        )
        assert trajectory["x"][0] == pytest.approx(width, rel=1e-7)


def test_repeated_doses_and_tables_are_not_missed():
    doses = ix.simulate(
        LAG, [720], [0], [0], lambda t: jnp.where((t % 24 > 8) & (t % 24 < 8.01), 1, 0)
    )
    spike = np.array([0, 400, 400.1, 400.2, 1000]), np.array([0, 0, 1, 0, 0])
    table = ix.ODEModel(lambda t, x, u, p: jnp.interp(t, *spike), states=["x"])
    assert_allclose([doses["x"], ix.simulate(table, [1000], [0])["x"]], [[0.3], [0.1]], rtol=1e-7)


def test_a_state_that_decays_by_17_decades_and_grows_again():
    result = ix.sensitivities(LAG_AS_RATE, [0, 20, 60], 1e5, 1, [3, 0, 0])
    expected = 1e5 * np.exp([0, -40, 0])
    assert_allclose(result.trajectory["x"], expected, rtol=1e-7)
    assert_allclose(result.states[:, 0, 1], expected * [0, 20, 60], rtol=1e-7)
    # Here the small values are rounding errors, and cannot be resolved.
    assert abs(ix.simulate(equations({"x": "1 - exp(x)"}), [100], 1)["x"][0]) < 1e-12


def test_every_form_of_the_arguments_gives_the_same_result():
    u, order = np.sin(T), np.random.default_rng(0).permutation(len(T))
    x = [1.0]
    for level in u[:-1]:
        x.append(level + (x[-1] - level) / np.e)
    expected = 2 * np.array(x) + u
    frame = pd.DataFrame({"other": 0, "u": u})
    for given_u in u, list(u), u[:, None], frame, frame["u"], {"u": u}:
        assert_allclose(
            ix.simulate(LAG, pd.Series(T), {"x": 1}, pd.Series({"k": 1}), given_u)["y"], expected
        )
    assert_allclose(ix.simulate(LAG, T[order], 1, 1, u[order])["y"], expected[order])
    assert_allclose(ix.simulate(LAG, [7, 7, 2], 1, 1, u, u_times=T)["y"], expected[[7, 7, 2]])
    assert_allclose(ix.simulate(LAG, T + 2000, 1, 1, u, t0=2000)["y"], expected)
    assert_allclose(ix.simulate(LAG, [0], 1, 1, 3)["y"], [5])


def test_a_function_of_time_is_retraced_at_each_call():
    level = np.ones(1)

    def u(t):
        return level + 0 * t

    first = ix.simulate(LAG, [1], [0], [0], u)["x"]
    level = 3 * level
    assert_allclose([first, ix.simulate(LAG, [1], [0], [0], u)["x"]], [[1], [3]])


def test_derivatives_in_times_inputs_and_parameters_to_second_order():
    def simulate_state(t, level, k):
        return ix.simulate(LAG, [t], [0], [k], lambda _: level)["x"][0]

    def compute_exact_state(t, level, k):
        return level * (1 - jnp.exp(-k * t)) / k

    args = 1.5, 2.0, 0.7
    assert_allclose(
        jax.grad(simulate_state, (0, 1, 2))(*args), jax.grad(compute_exact_state, (0, 1, 2))(*args)
    )
    assert_allclose(
        jax.hessian(simulate_state, 2)(*args), jax.hessian(compute_exact_state, 2)(*args)
    )
    effects = jax.grad(lambda u: ix.simulate(LAG, T, [0], [1], u)["x"][-1])(np.zeros(11))
    assert_allclose(effects, np.r_[np.diff(np.exp(T - 10)), 0])


def test_a_diverging_batch_element_does_not_affect_the_others():
    model = equations({"x": "x^2"})
    batch = jax.vmap(lambda x0, t0: ix.simulate(model, [0.25, 1], [x0], t0=t0))
    trajectories = batch(np.array([0.5, 2, 0.5]), np.array([0, 0, 0.5]))
    assert_allclose(trajectories["x"], [[4 / 7, 1], [4, np.nan], [np.nan, np.nan]])
    assert list(trajectories.status) == [
        ix.Status.CONVERGED,
        ix.Status.DIVERGED,
        ix.Status.INVALID_DATA,
    ]
    with pytest.warns(ix.FitWarning, match="from t = 1: the solution blows up"):
        ix.simulate(model, [0.25, 1], [2], stiff=False)


def test_batch_elements_share_one_loop_with_their_own_step_sizes():
    decay, t = equations({"x": "-k*x"}), np.linspace(0, 1, 200)
    batch = jax.vmap(lambda k: ix.simulate(decay, t, [1], [k])["x"])
    rates = np.array([0.01, 1, 10])
    assert_allclose(batch(rates), np.exp(-np.outer(rates, t)), rtol=1e-6)

    # A condition for each batch element makes JAX copy all the samples in each iteration.
    def find_loops(jaxpr):
        return [step.params for step in iterate_equations(jaxpr) if step.primitive.name == "while"]

    outer = find_loops(jax.make_jaxpr(batch)(rates).jaxpr)
    inner = [loop for each in outer for loop in find_loops(each["body_jaxpr"].jaxpr)]
    assert {loop["cond_jaxpr"].out_avals[0].shape for loop in inner} == {()}


def test_a_jump_that_moves_with_a_parameter_has_its_derivative():
    result = ix.sensitivities(equations({"x": "sign(t - on)"}), [3], [1], [1])
    assert_allclose(result.states[0, 0], [1, -2])


def test_an_eager_gradient_of_a_nonstiff_model_does_not_trace_the_implicit_solver(monkeypatch):
    monkeypatch.delattr("identax.ode.radau.RadauSolver.step")
    derivative = jax.grad(lambda k: ix.simulate(LAG_AS_RATE, [1], [1], [k], 0)["x"][0])(1.0)
    assert derivative == pytest.approx(np.e)


def test_the_core_lowers_for_cuda_without_a_callback():
    traced = jax.jit(
        jax.grad(lambda k: ix.simulate(LAG, T, [1], [k], jnp.sin).outputs.sum())
    ).trace(1.0)
    assert_lowers_for_cuda(traced)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x0": {"X": 1}}, "x0 names 'X' \\(did you mean 'x'"),
        ({"x0": [1, 2]}, "one number for each of the 1 states"),
        ({"parameters": {}}, "no value for the parameters k"),
        ({"parameters": {"k": np.nan}}, "NaN"),
        ({"u": None}, "no value for the inputs u"),
        ({"u": [1, 2]}, "u_times"),
        ({"u": lambda t: 1 if t > 1 else 0}, "u must be JAX code"),
        ({"t": [-1, 1]}, "t0="),
        ({"t": []}, "list of times"),
    ],
)
def test_invalid_arguments_are_rejected(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ix.simulate(LAG, **{"t": T, "x0": [1], "parameters": [1], "u": 0} | changes)
