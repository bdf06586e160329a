"""Resets and jumps of f, against closed forms and their derivatives."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import identax as ix

equations = ix.ODEModel.from_equations
TIMES = np.linspace(0.5, 10, 20)
BALL = equations({"h": "v", "v": "-g"}, events=[ix.Event("h < 0", {"v": "-e*v"})])
GROWTH = equations({"x": "x*(s + (r - s)*(1 - sign(x - 5))/2)"})
INFUSION = equations({"A": "where(t < D, 100/D, 0) - k*A"})


def solve_ball(unknowns):
    height, speed, g, e = unknowns
    impact_speed = jnp.sqrt(speed**2 + 2 * g * height)
    start, states = (speed + impact_speed) / g, compute_flight(height, speed, g, TIMES)
    for _ in range(30):
        impact_speed = e * impact_speed
        flight = compute_flight(0, impact_speed, g, TIMES - start)
        states = jnp.where(start < TIMES[:, None], flight, states)
        start += 2 * impact_speed / g
    return states


def compute_flight(height, speed, g, t):
    return jnp.stack([height + speed * t - g * t**2 / 2, speed - g * t], axis=1)


def solve_growth(unknowns):
    x0, s, r = unknowns
    switch_time = jnp.log(5 / x0) / r
    later = 5 * jnp.exp(s * (TIMES - switch_time))
    return jnp.where(switch_time > TIMES, x0 * jnp.exp(r * TIMES), later)[:, None]


def compute_infusion(rate, start, duration, k):
    def compute_step_response(elapsed):
        return -jnp.expm1(-k * jnp.where(elapsed > 0, elapsed, 0)) / k

    return rate * (
        compute_step_response(TIMES - start) - compute_step_response(TIMES - start - duration)
    )


def solve_infusion(unknowns):
    x0, duration, k = unknowns
    return (x0 * jnp.exp(-k * TIMES) + compute_infusion(100 / duration, 0, duration, k))[:, None]


CASES = {
    "ball": (BALL, solve_ball, np.array([10.0, 1.0, 9.81, 0.85])),
    "growth": (GROWTH, solve_growth, np.array([1.0, 0.3, 0.72])),
    "infusion": (INFUSION, solve_infusion, np.array([0.0, 2.7, 0.2])),
}


def assert_matches_closed_form(model, solve_exactly, unknowns, **options):
    result = ix.sensitivities(model, TIMES, *np.split(unknowns, [len(model.states)]), **options)
    assert_allclose(result.trajectory.states, solve_exactly(unknowns), rtol=1e-6, atol=1e-6)
    assert_allclose(result.states, jax.jacfwd(solve_exactly)(unknowns), rtol=1e-6, atol=1e-6)


def simulate_unknowns(model, unknowns):
    return ix.simulate(model, TIMES, *jnp.split(unknowns, [len(model.states)]), stiff=False).states


@pytest.mark.parametrize("stiff", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_sensitivities_match_closed_form(name, stiff):
    assert_matches_closed_form(*CASES[name], stiff=stiff)


@given(st.floats(5, 50), st.floats(-5, 5), st.floats(0.87, 1))
def test_ball_from_random_starts(height, speed, restitution):
    unknowns = np.array([height + np.pi / 10, speed, 9.81, restitution])
    assert_matches_closed_form(BALL, solve_ball, unknowns, stiff=False)


@pytest.mark.parametrize("name", ["ball", pytest.param("growth", marks=pytest.mark.slow)])
def test_gradient_under_jit_and_vmap(name):
    model, solve_exactly, unknowns = CASES[name]
    batch = unknowns * np.array([[1.0], [1.03], [0.98]])
    gradient = jax.grad(lambda x: simulate_unknowns(model, x).sum())
    expected = jax.vmap(jax.grad(lambda x: solve_exactly(x).sum()))(batch)
    assert_allclose(jax.jit(jax.vmap(gradient))(batch), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ball", "growth"])
def test_second_derivatives(name):
    model, solve_exactly, unknowns = CASES[name]

    def compute_sensitivities(x):
        return ix.sensitivities(
            model, TIMES, *jnp.split(x, [len(model.states)]), stiff=False
        ).states

    expected = jax.jacfwd(jax.jacfwd(solve_exactly))(unknowns)
    assert_allclose(jax.jacfwd(compute_sensitivities)(unknowns), expected, rtol=1e-6, atol=1e-5)


def test_equal_durations_keep_their_own_derivatives():
    model = equations({"A": "3*(t < D1) + 5*(t < D2) + 7*(t >= D2) + (t < 2.7) - A"})

    def solve_exactly(unknowns):
        x0, first, second = unknowns
        pulses = (3, 0, first), (5, 0, second), (7, second, 100), (1, 0, 2.7)
        return (x0 * np.exp(-TIMES) + sum(compute_infusion(*x, 1) for x in pulses))[:, None]

    assert_matches_closed_form(model, solve_exactly, np.array([1, 2.7, 2.7]))


def test_lagged_periodic_dosing_and_table_in_jax_code():
    def compute_rates(t, x, u, p):
        lag, duration, period = p
        row = jnp.searchsorted(jnp.stack([lag, 3 * duration]), t)
        return [
            jnp.where((t - lag) % period < duration, 1.0, 0.0) - x[0],
            jnp.array([0, 2.0, 0])[row] - x[1],
        ]

    def solve_exactly(unknowns):
        first, second, lag, duration, period = unknowns
        doses = sum(compute_infusion(1, lag + k * period, duration, 1) for k in range(4))
        table = compute_infusion(2, lag, 3 * duration - lag, 1)
        return jnp.stack([first * np.exp(-TIMES) + doses, second * np.exp(-TIMES) + table], 1)

    model = ix.ODEModel(compute_rates, states=["a", "b"], parameters=["lag", "D", "period"])
    assert_matches_closed_form(model, solve_exactly, np.array([0, 0, 0.63, 1.09, 3.13]))


def test_simultaneous_and_triggered_events():
    events = [
        ix.Event("a > 2.2", {"a": "0"}),
        ix.Event("b > 2.2", {"b": "0", "flag": "1"}),
        ix.Event("flag > 0.5", {"flag": "0", "time": "t"}),
    ]
    model = equations({"a": "p", "b": "q", "flag": 0, "time": 0}, events=events)
    result = ix.sensitivities(model, [3], [0, 0, 0, 0], [1, 1])
    assert_allclose(result.trajectory.states, [[0.8, 0.8, 0, 2.2]], atol=1e-8)
    assert_allclose(result.states[0, :, -2:], [[3, 0], [0, 3], [0, 0], [0, -2.2]], atol=1e-6)


@pytest.mark.parametrize("condition", ["t >= 2", "t > 2", "2 <= t < 2.000001"])
def test_sample_at_the_time_of_an_event_follows_it(condition):
    model = equations({"x": "-x"}, events=ix.Event(condition, {"x": "x + dose"}))
    expected = np.exp([-1, -2, -2, -3]) + 5 * np.array([0, 1, 1, np.exp(-1)])
    assert_allclose(ix.simulate(model, [1, 2, 2, 3], [1], [5])["x"], expected, rtol=1e-8)


def test_event_that_stops_the_state_on_its_threshold():
    tank = equations({"h": "q*pump", "pump": 0}, events=ix.Event("h > limit", {"pump": 0}))
    for flow, limit in np.random.default_rng(0).uniform(1, 3, (20, 2)):
        result = ix.sensitivities(tank, [5], [0, 1], [flow, limit])
        assert_allclose(result.trajectory["h"], limit)
        assert_allclose(result.states[0, 0], [0, 0, 0, 1], atol=1e-9)


def test_resets_use_the_values_before_the_event():
    swap = ix.Event("clock > 1", {"a": "b", "b": "a + u"})
    model = ix.ODEModel(
        lambda t, x, u, p: [1.0, 0.0, 0.0], states=["clock", "a", "b"], inputs=["u"], events=[swap]
    )
    assert_allclose(ix.simulate(model, [2], [0, 3, 4], u=10).states, [[2, 4, 13]])
    assert_allclose(ix.simulate(model, [2], [1.5, 3, 4], u=10).states, [[3.5, 3, 4]])


@pytest.mark.parametrize("restitution", [0.01, 0.1, 0.5, 0.95])
def test_accumulating_bounces_end_with_a_status(restitution):
    end_time = (1 + restitution) / (1 - restitution)
    with pytest.warns(ix.FitWarning, match="chatter"):
        result = ix.simulate(BALL, [0.99 * end_time, 1.1 * end_time], [1, 0], [2, restitution])
    assert result.status == ix.Status.DIVERGED
    assert 0 <= result["h"][0] < 0.02
    assert np.isnan(result["h"][1])


def test_continuous_branches_at_a_steady_state_add_no_jump():
    model = equations({"a": "20*(c - a)", "b": "where(a > c, a - c, 2*(a - c)) - b"})
    result = ix.sensitivities(model, [30], [0, 0], [1])
    assert_allclose(result.states[0], [[0, 0, 1], [0, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("name", ["growth", pytest.param("infusion", marks=pytest.mark.slow)])
def test_standard_errors_of_a_fit_are_those_of_the_closed_form(name):
    model, solve_exactly, unknowns = CASES[name]
    y = solve_exactly(unknowns)[:, 0] + 0.2 * np.random.default_rng(0).normal(size=len(TIMES))
    start = dict(zip(model.parameters, 1.1 * unknowns[1:], strict=True))
    fit = ix.fit_ode(
        model, TIMES, y, x0={model.states[0]: unknowns[0]}, start=start, noise="absolute"
    )
    estimate = np.append(unknowns[:1], [fit.estimates[name] for name in model.parameters])
    jacobian = np.asarray(jax.jacfwd(solve_exactly)(estimate))[:, 0, 1:]
    variance = np.sum((y - solve_exactly(estimate)[:, 0]) ** 2) / (len(y) - 2)
    assert_allclose(fit.covariance, variance * np.linalg.inv(jacobian.T @ jacobian), rtol=1e-4)


def test_identifiability_includes_the_parameters_of_events():
    model = equations({"x": "a*b*x"}, events=[ix.Event("x > c", {"x": 1})])
    nominal = {"c": 2, "a": 0.5, "b": 0.7}
    report = ix.identifiability(model, x0={"x": 1}, nominal=nominal, t=TIMES)
    assert set(report.unidentifiable) == {"a", "b"}
    with pytest.raises(ValueError, match="it has events"):
        ix.identifiability(model, method="larc")


def test_events_survive_pickling_and_new_outputs():
    model = pickle.loads(pickle.dumps(BALL))
    assert model == BALL != equations({"h": "v", "v": "-g"}, events=ix.Event("h < e", {"v": 0}))
    assert model.with_outputs(["2*h"]).events == BALL.events
    assert "h < 0" in repr(model)
    micro = equations({"x": "-\u00b5*x"}, events=[ix.Event("x < \u03bc", {"x": "2*\u03bc"})])
    assert micro.parameters == ("\u00b5",)


@pytest.mark.parametrize(
    ("create_events", "message"),
    [
        (lambda: ix.Event("x - 1", {"x": 0}), "must be a comparison"),
        (lambda: ix.Event("x == 1", {"x": 0}), "equality"),
        (lambda: ix.Event("u > 1", {"x": 0}), "uses the input 'u'"),
        (lambda: ix.Event("x > 1", {"k": 0}), "names 'k'.*the states are x"),
        (lambda: ix.Event("x > 1", "x = 0"), "reset must be a dict"),
        (lambda: ix.Event(lambda x: x > 1, {"x": 0}), "condition must be text"),
        (lambda: ["x > 1"], "list of ix.Event"),
    ],
)
def test_invalid_events_raise_with_cause(create_events, message):
    with pytest.raises((TypeError, ValueError), match=message):
        equations({"x": "u - k*x"}, inputs=["u"], events=create_events())
