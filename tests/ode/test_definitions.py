"""Named expressions, and the inputs and sources of reaction schemes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import identax as ix

equations, scheme = ix.ODEModel.from_equations, ix.ODEModel.from_scheme
DEFINITIONS = {"flux": "CL*C", "C": "A/V", "unused": "z*A"}


def test_definitions_equal_their_written_out_form():
    model = equations({"A": "u - flux"}, {"y": "2*C"}, ["u"], definitions=DEFINITIONS)
    assert model.parameters == ("CL", "V")
    assert_allclose(model.derivative(0, [6], [1], [2, 3]), [-3])
    assert_allclose(model.observe(0, [6], [1], [2, 3]), [4])
    assert_allclose(model.with_outputs(["C", "unused"]).observe(0, [6], [1], [2, 3, 5]), [2, 30])


def test_long_chain_of_definitions():
    definitions = {f"d{k}": f"d{k + 1} + 1" for k in range(3000)} | {"d3000": "k*x"}
    assert equations({"x": "d0"}, definitions=definitions).parameters == ("k",)


def test_events_use_definitions():
    event = ix.Event("C > limit", {"A": "C"})
    model = equations({"A": "1"}, definitions=DEFINITIONS, events=[event])
    assert_allclose(ix.simulate(model, [7], [0], {"limit": 2, "V": 3})["A"], [3])


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        ({"a": "b", "b": "2*a"}, "circular: . uses . uses ."),
        ({"x": "1"}, "'x' cannot name a definition"),
        ({"a b": "1"}, "letters, digits"),
        ({"a": "1 +"}, "the definition of a"),
        (["a"], "must be a dict"),
    ],
)
def test_invalid_definitions_raise_with_cause(definitions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        equations({"x": "-a*x"}, definitions=definitions)


def test_scheme_with_sources_and_inputs():
    model = scheme("-> A : s*u; A -> B : k; -> B", ["C"], ["u"], definitions={"C": "B/V"})
    assert model.parameters == ("s", "k", "k_source_B", "V")
    values = np.array([2, 3, 5, 7])
    assert_allclose(model.derivative(0, [1, 14], [10], values), [17, 8])
    assert_allclose(model.observe(0, [1, 14], [10], values), [2])


def test_fit_rates_refuses_a_source():
    with pytest.raises(ValueError, match="it is a source"):
        ix.fit_rates([0, 1, 2], {"A": [0, 0.6, 0.9]}, "-> A; A -> sink")
