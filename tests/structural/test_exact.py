"""The exact rank test, through the public functions."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import equinox as eqx
import flint
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import identax as ix
from benchmarks.data import load_published_models
from identax.examples.serc import heat_and_power_plant
from identax.structural.problem import lower_model_function
from identax.symbolic.evaluation import ARGUMENT_COUNTS, FUNCTIONS, evaluate_program
from tests.helpers import needs_data

from_equations = ix.ODEModel.from_equations


def run_exact_test(*model, **options):
    return ix.identifiability(from_equations(*model), method="larc", **options)


@needs_data
def test_published_models_match_published_verdicts():
    for model in load_published_models():
        for key in range(1 if len(model.equations[0]) > 30 else 5):
            report = model.run_rank_test(key=key)
            assert report.conclusive, model.name
            assert model.matches_expected(report), model.name


@given(st.integers(0, 1000))
def test_linear_systems_have_kalman_ranks(seed):
    rng = np.random.default_rng(seed)
    A, b = (rng.integers(-2, 3, shape) * (rng.random(shape) < 0.5) for shape in [(4, 4), 4])
    rows = [" + ".join(f"{a}*x{j}" for j, a in enumerate(row)) for row in (*A, b)]
    model = from_equations({f"x{i}": f"{rows[i]} + {b[i]}*u" for i in range(4)}, [rows[4]], ["u"])
    powers = np.array([np.linalg.matrix_power(A, k) for k in range(4)])
    assert ix.observability(model).rank == np.linalg.matrix_rank(b @ powers)
    assert ix.accessibility(model).rank == np.linalg.matrix_rank(powers @ b)


def test_heat_and_power_plant_ranks():
    assert ix.identifiability(heat_and_power_plant()).rank == 40
    assert ix.accessibility(heat_and_power_plant()).rank == 14
    one_output = ix.identifiability(heat_and_power_plant(["x1"]))
    assert (one_output.rank, one_output.unobservable) == (33, ("x13", "x14"))
    assert ix.identifiability(heat_and_power_plant(["x1"]), known=one_output.to_fix).full_rank


def test_report_lists_combinations_and_groups():
    report = run_exact_test({"x": "-(k1 + 2*k2)*x + u*a/b^2", "z": "x"}, ["x"], ["u"])
    assert report.combinations == ("a/b^2", "k1 + 2*k2")
    assert report.groups == (("z",), ("k1", "k2"), ("a", "b"))
    assert "only a/b^2, k1 + 2*k2 can be found" in str(pickle.loads(pickle.dumps(report)))


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"abs", "sign", "min", "max", "where"}))
def test_function_derivatives_match_closed_forms(name):
    # The output is constant only if z follows the true derivative, and x is then unobservable.
    derivatives = {
        "exp": "exp(x)", "expm1": "exp(x)", "log": "1/x", "log1p": "1/(1 + x)",
        "log2": "1/x/log(2)", "log10": "1/x/log(10)", "sin": "cos(x)", "cos": "-sin(x)",
        "tan": "1 + tan(x)^2", "asin": "(1 - x^2)^-0.5", "acos": "-1/sqrt(1 - x^2)",
        "atan": "1/(1 + x^2)", "atan2": "a/(a^2 + x^2)", "sinh": "cosh(x)", "cosh": "sinh(x)",
        "tanh": "cosh(x)^-2", "asinh": "1/sqrt(x^2 + 1)", "acosh": "1/sqrt(x^2 - 1)",
        "atanh": "1/(1 - x^2)", "sqrt": "0.5/sqrt(x)", "pow": "a*x^(a - 1)",
        "erf": "2*exp(-x^2)/sqrt(acos(-1))",
    }  # fmt: skip
    output = f"z - {name}({'x, a' if name in ARGUMENT_COUNTS else 'x'})"
    for factor, rank in ("1", 1), ("1.000000000000000000001", 2):
        model = from_equations(
            {"x": "u", "z": f"{factor}*u*({derivatives[name]})"}, [output], ["u"]
        )
        assert ix.observability(model, method="larc").rank == rank


def test_transcendental_identities_and_decimals_are_exact():
    assert run_exact_test({"x": "a*exp(x)"}).full_rank
    assert run_exact_test({"x": "exp(a + b) - exp(a)*exp(b) + c"}).unidentifiable == ("a", "b")
    assert run_exact_test({"x": "-(0.1*a + 0.2*a + 0.3*b)*x + a + b"}).combinations == ("a + b",)
    assert run_exact_test({"x": "-(a + b)*x + exp(-300)*b"}).full_rank
    assert run_exact_test({"x": "b - k*x + V*erf(t - 20)"}).full_rank


def test_rank_rises_after_stall_at_special_point():
    assert run_exact_test({"x": "1 + a*x^40"}, known={"x": 0}).full_rank
    assert run_exact_test({"x": "a*t^30"}).full_rank
    assert run_exact_test(
        {"x": "1", "y": "x^3", "z": "y^3", "w": "a*z^3"}, ["w"], known=dict.fromkeys("xyzw", 0)
    ).full_rank
    at_equilibrium = run_exact_test({"x": "-a*x", "z": "x - b*z"}, ["z"], known={"x": 0})
    assert (at_equilibrium.unidentifiable, at_equilibrium.conclusive) == (("a",), True)
    assert run_exact_test({"x": "y", "y": "z", "z": "a"}, ["x"], known=["x", "y", "z"]).full_rank


def test_experiments_and_constant_inputs():
    model = {"x": "a + b*u + c*u^2 - x"}, ["x"], ["u"]
    assert run_exact_test(*model).full_rank
    ranks = [run_exact_test(*model, constant_inputs=True, experiments=k).rank for k in (1, 2, 3, 4)]
    assert ranks == [2, 4, 6, 7]
    assert run_exact_test({"x": "1", "z": "1"}, ["x"], experiments=2).unobservable == ("z",)


def test_x0_defines_the_experiment():
    model = ix.ODEModel.from_scheme("A -> B : k*f; A -> sink : k*(1 - f)", ["B"])
    assert ix.identifiability(model, x0={"A": 100}).full_rank
    assert ix.identifiability(model, x0={"A": "M0"}).combinations == ("f*M0",)
    assert ix.identifiability(model, x0=[{"A": "M0"}, {"A": 1}]).full_rank


def test_narrow_domain_and_singular_initial_time():
    flows = ["u", *(f"k{i}*sqrt(h{i} - h{i + 1})" for i in range(7)), "0"]
    assert run_exact_test(
        {f"h{i}": f"{flows[i]} - {flows[i + 1]}" for i in range(8)}, None, ["u"]
    ).full_rank
    assert run_exact_test({"x": "a*log(x - 30) + b/t"}).full_rank


def test_lowered_program_matches_jax_function():
    def f(t, x, u, p):
        v = (
            p[:4].reshape(2, 2).T @ x[::-2]
            + jnp.cumsum(x)[1:] * jnp.prod(x)
            + jnp.diag(x[:2]) @ p[np.array([4, 0])]
        )
        a, b = v
        first = jnp.zeros(3).at[np.array([0, 0, 2])].add(jnp.array([a, b, jax.nn.sigmoid(t)]))
        return first.at[1].set(jnp.linalg.norm(x) ** p[4]) + jnp.roll(x, 1) * u / jnp.pi

    model = ix.ODEModel(f, states=list("xyz"), parameters=list("abcde"), inputs=["u"])
    args = [np.random.default_rng(0).uniform(1, 2, size) for size in [(), 3, 1, 5]]
    lowered = jax.jit(partial(evaluate_program, lower_model_function(model, model.f)))
    np.testing.assert_allclose(lowered(*args), jax.jit(f)(*args))


def test_three_phase_sum_is_conserved_in_jax_code():
    def f(t, x, u, p):
        return jnp.append(u[0] * jnp.sin(x[3] + 2 * np.pi / 3 * np.arange(3)), u[1])

    report = ix.accessibility(ix.ODEModel(f, states=list("abcw"), inputs=["u", "v"]))
    assert (report.method, report.inaccessible) == ("larc", ("a", "b", "c"))


def test_computed_constants_do_not_break_a_conservation_law():
    rates = np.random.default_rng(0).random((3, 3))
    rates -= np.diag(rates.sum(axis=0))
    model = ix.ODEModel(
        lambda t, x, u, p: rates @ x, lambda t, x, u, p: x.sum(), states=list("abc")
    )
    assert ix.observability(model).rank == 1


def test_linear_network_is_identifiable_up_to_change_of_basis():
    network = eqx.nn.MLP(
        1, 1, 2, 1, lambda x: x, use_bias=False, use_final_bias=False, key=jax.random.key(0)
    )
    assert (
        ix.identifiability(
            ix.ODEModel(lambda t, x, u, p: p(x), states=["x"], parameters=network)
        ).rank
        == 2
    )


def test_threads_get_the_serial_results_and_preserve_the_flint_context(monkeypatch):
    dynamics = {f"x{i}": f"sin(a{i}*x{(i + 1) % 5}) - b{i}*x{i}" for i in range(5)}
    model = from_equations(dynamics | {"x0": "u + sin(a0*x1) - b0*x0"}, ["x0"], ["u"])
    calls = [
        lambda: str(ix.identifiability(model, key=jax.random.key(1))),
        lambda: str(ix.observability(model)),
        lambda: str(ix.accessibility(model, known=dict.fromkeys(model.states, 0))),
        lambda: ix.minimal_outputs(model, ["x0", "x1"]),
    ]
    expected = [call() for call in calls]
    monkeypatch.setattr(flint.ctx, "prec", 20)
    monkeypatch.setattr(flint.ctx, "cap", 2)
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda call: call(), calls * 3)) == expected * 3
    finally:
        sys.setswitchinterval(switch_interval)
    assert (flint.ctx.prec, flint.ctx.cap) == (20, 2)


def test_minimal_outputs():
    model = from_equations({"a": "-k1*a", "b": "-k2*b", "c": "b - k3*c"}, {"sum": "a + c"})
    assert ix.minimal_outputs(model) == [("a", "c")]
    assert ix.minimal_outputs(model, ["a", "sum", "gain*(a + c)"]) == [("sum",), ("gain*(a + c)",)]
    assert ix.minimal_outputs(model, ["a", "b"]) == []
    with pytest.raises(ValueError, match="did you mean 'b'"):
        ix.minimal_outputs(model, ["a", "B"])
    with pytest.raises(ValueError, match="candidates must be at most 2,000"):
        ix.minimal_outputs(model, [f"a^{k}" for k in range(2001)])
    gain = ix.ODEModel(
        lambda t, x, u, p: -p[0] * x,
        lambda t, x, u, p: p[1] * x,
        states=["x"],
        parameters=np.array(["k", "c"]),
    )
    assert ix.minimal_outputs(gain, ["x", "y1"]) == [("x",), ("y1",)]
    jax_model = ix.ODEModel(model.derivative, states=model.states, parameters=model.parameters)
    assert ix.minimal_outputs(jax_model, {"p": "a", "q": "2*c", "r": "b"}) == [("p", "q")]
    assert ix.minimal_outputs(heat_and_power_plant()) == [("x13",), ("x14",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known": ["K"]}, "did you mean 'k'"),
        ({"known": {"k": "one"}}, "real numbers"),
        ({"method": "exact"}, "auto, larc, serc"),
        ({"experiments": 0}, "at least 1"),
        ({"experiments": 10**9}, "at most 100,"),
        ({"x0": [{"x": 1}] * 101}, "experiments in x0 must be at most 100,"),
        ({"t": np.arange(1.0, 1_000_002)}, "times in t must be at most 1,000,000"),
        ({"constant_inputs": ["u"]}, "there are no inputs"),
        ({"x0": {"x": "x"}}, "new name"),
        ({"x0": {}}, "no value for the states x"),
        ({"method": "larc", "known": {"x": 0}}, "no power series"),
        ({"method": "larc", "nominal": {"x": 1}}, 'for method="serc"'),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ix.identifiability(from_equations({"x": "k - sqrt(x)"}), **options)
