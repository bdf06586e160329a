"""The expression parser, and the evaluation of parsed programs."""

import math
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from identax.symbolic.evaluation import (
    ARGUMENT_COUNTS,
    FUNCTIONS,
    evaluate_as_written,
    evaluate_program,
)
from identax.symbolic.graph import Graph
from identax.symbolic.overflow import prevent_overflow
from identax.symbolic.parsing import parse_expression


def parse_program(*texts, names=("a", "b")):
    graph = Graph()
    return graph.extract_program(
        [parse_expression(graph, text, "the text") for text in texts], names
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-a^2", -9),
        ("2^-b", 0.25),
        ("b**a^b", 512),
        ("a - b - 1 + a", 3),
        ("a/b/2*4", 3),
        ("a*-b", -6),
        ("1.5e1 + .5 + 2.", 17.5),
        ("(-b)^3", -8),
        ("max(a, b*2) - ln(1)", 4),
        (7, 7),
        (np.float32(0.5), 0.5),
    ],
)
def test_precedence_and_literals(text, expected):
    assert evaluate_program(parse_program(text), [3, 2])[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        "a > b",
        "a >= 3",
        "a < 3",
        "b <= a - 1",
        "1 < b < a",
        "1 < a < b",
        "a > b or a < b and b > 5",
        "(a > b or a < b) and b > 5",
        "not a > b or b > 1",
        "not not(a > 2*b)",
        "2*(a > b) + (b > 0)",
    ],
)
def test_logic_matches_python(text):
    assert evaluate_program(parse_program(text), [3, 2]).item() == eval(text, {"a": 3, "b": 2})


def test_where_ignores_the_other_branch():
    program = parse_program("where(a > 0, log(a), b)")
    value, derivative = jax.jvp(
        lambda x: evaluate_program(program, x), (-np.ones(2),), (np.ones(2),)
    )
    assert (value, derivative) == (-1, 1)


def test_functions_match_the_math_module():
    reference = {**vars(math), "abs": abs, "sign": np.sign, "min": min, "max": max}
    reference["where"] = np.where
    args = {
        name: (1.3 if name == "acosh" else 0.3, 0.7, 0.9)[: ARGUMENT_COUNTS.get(name, 1)]
        for name in FUNCTIONS
    }
    texts = [f"{name}({', '.join(f'{x}*a' for x in args[name])})" for name in FUNCTIONS]
    expected = [reference[name](*args[name]) for name in FUNCTIONS]
    assert_allclose(
        jax.jit(lambda x: evaluate_program(parse_program(*texts), x))(np.ones(2)), expected
    )


def test_no_name_is_reserved():
    names = (
        "I",
        "S",
        "E",
        "N",
        "e",
        "pi",
        "beta",
        "gamma",
        "lambda",
        "exp",
        "β",
        "or",
        "not",
        "and",
    )
    assert parse_program(" + ".join(names), names=names).symbols == names


EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "2", "0.5", "1", "0"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("sin(-{})".format, inner)
        | st.builds("{} / (2 + {}**2)".format, inner, inner)
    ),
    max_leaves=12,
)


@given(st.lists(EXPRESSIONS, min_size=1, max_size=3))
def test_scalar_and_vectorized_evaluation_match_python(texts):
    expected = [eval(text, {"a": 0.7, "b": -1.9, "sin": math.sin}) for text in texts]
    program = prevent_overflow(parse_program(*texts))
    for limit in 0, 1000:
        evaluate = jax.jit(partial(evaluate_as_written, program, max_scalar_nodes=limit))
        assert_allclose(evaluate(np.array([0.7, -1.9])), expected, atol=1e-12)


@given(st.text("ab2.e+-*/^(), exp_[]'", max_size=20))
def test_random_text_parses_or_raises_with_a_character_offset(text):
    try:
        parse_program(text)
    except ValueError as error:
        assert "the text, at character" in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + expp(b)", r"character 5: unknown function 'expp' \(did you mean 'exp'"),
        ("2 a", "character 3: syntax error"),
        ("(a + b", "but found the end"),
        ("a +", "expected a name"),
        ("sin(a, b)", "takes 1 argument,"),
        ("a/(1 - 1)", "division by zero"),
        ("__import__('os')", "unknown function"),
        ("a.real", "syntax error"),
        ("1e999999999", "out of range"),
        pytest.param("(" * 5000 + "a" + ")" * 5000, "too deeply", id="brackets"),
        pytest.param("-" * 5000 + "a", "too deeply", id="signs"),
        pytest.param("a+" * 10**6 + "a", "too long", id="length"),
    ],
)
def test_invalid_text_raises(text, message):
    with pytest.raises(ValueError, match=message):
        parse_program(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-x(t - 0.5)", "delays are not supported"),
        ("x(t-tau)", "delays are not supported"),
        ("a*u( t - 1 )", "delays are not supported"),
        ("delay(x, 1)", "delays are not supported"),
        ("-k*x(t)", r"write x instead of x\(t\)"),
        ("expp(t - 1)", "did you mean 'exp'"),
    ],
)
def test_call_of_a_signal_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message) as error:
        parse_program(text)
    assert "max" not in str(error.value)


def test_large_constant_power_is_not_folded():
    assert len(parse_program("9^9^9^9").nodes) == 4


def test_floats_are_converted_to_exact_expressions():
    graph = Graph()
    assert graph.add_float(0.1 + 0.2) == parse_expression(graph, "0.3", "")
    assert graph.add_float(1 / 3) == parse_expression(graph, "1/3", "")
    assert graph.add_float(2 * math.pi / 3) == parse_expression(graph, "(8/3)*atan(1)", "")
    assert graph.add_float(1.23456e-200) == parse_expression(graph, "1.23456e-200", "")
