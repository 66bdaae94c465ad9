"""The composites of a traced function reach the passes as single nodes."""

import numpy as np
import pytest
from helpers import assert_close

import minigrad as mg
from minigrad.compiler.passes import PASSES
from minigrad.compiler.rewrite import rewrite


@pytest.fixture
def log_of_softmax():
    """Puts a pass in front of the others, as a student would."""

    @rewrite
    def use_log_softmax(node, g):
        inner = g.producer(node.inputs[0]) if node.op.name == "log" else None
        if inner is not None and inner.op.name == "softmax":
            return g.call("log_softmax", *inner.inputs, **inner.attrs)
        return None

    PASSES.insert(0, use_log_softmax)
    yield
    PASSES.remove(use_log_softmax)


@pytest.mark.slow
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_pass_sees_a_softmax_and_makes_another_composite(log_of_softmax, requires_grad):
    x = mg.tensor([[0.0, -200.0], [1.0, 1.0]], requires_grad=requires_grad)
    function = mg.compile(lambda x: x.softmax(1).log())
    assert x.softmax(1).log()[0, 1].item() == -np.inf  # since exp(-200) is 0 in float32
    assert_close(function(x), np.array([[0, -200], [-np.log(2), -np.log(2)]], np.float32))
    assert "= log_softmax(" in function.explain(x).graph(after="use_log_softmax")


@pytest.mark.slow
def test_a_plan_holds_only_while_the_passes_stay_as_they_were():
    @rewrite
    def skip_negations(node, g):
        return node.inputs[0] if node.op.name == "neg" else None

    function, x = mg.compile(lambda x: -x * 2), mg.ones(())
    assert [function(x).item() for _ in range(4)] == [-2] * 4  # enough calls for a replay
    PASSES.append(skip_negations)
    try:
        assert [function(x).item() for _ in range(4)] == [2] * 4
    finally:
        PASSES.remove(skip_negations)
    assert function(x).item() == -2


def test_the_trace_shows_a_composite_above_its_parts():
    lines = mg.compile(lambda x: x.softmax(0) * 2).explain(mg.ones(4)).graph(after="trace").splitlines()
    top = [line.split("= ")[-1].split("(")[0] for line in lines[:-1] if not line.startswith(" ")]
    assert top == ["input", "softmax", "mul"] and any(line.startswith("    ") and "= exp(" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("habit", ["plain", "reads a tensor from outside", "keeps a tensor", "pauses"])
def test_a_composite_with_a_kernel_may_do_more_than_compute(registries, habit):
    """Only the plain one can be the body of one node, which then runs as its kernel."""
    scale, kept = mg.tensor(2.0), []

    def forward(x):
        doubled = x * (scale if habit == "reads a tensor from outside" else 2)
        if habit == "keeps a tensor":
            kept.append(doubled)
        elif habit == "pauses":
            doubled.sum().item()
        return doubled + 1

    op = mg.register_op("twice_plus_one", infer_meta=lambda x: x, forward=forward, composite=True)
    mg.register_kernel("twice_plus_one", "cpu", lambda x: 2 * x + 1, in_compiled="alone")
    function, x = mg.compile(lambda x: op(x)), mg.arange(3.0)
    assert function(x).tolist() == [1, 3, 5]
    assert [y.tolist() for y in kept] == [[0, 2, 4]] * (habit == "keeps a tensor")
    assert ("= twice_plus_one(" in function.explain(x).graph()) == (habit == "plain")
