"""Each pass on graphs that are written by hand, with no tensors."""

import pytest

from minigrad.base.dtypes import bfloat16, float32, int64
from minigrad.compiler.graph import Builder, Update, opened, walk, without_dead_code
from minigrad.compiler.passes import (
    PASSES,
    add_epilogues,
    choose_kernels,
    drop_identities,
    keep_half_weights,
    open_composites,
    share_subexpressions,
)
from minigrad.compiler.rewrite import rewrite
from minigrad.compiler.schedule import schedule
from minigrad.plugins.kernels import register_kernel


@pytest.fixture
def g():
    return Builder()


def names(graph):
    """The ops, after a check that each reads only what is there."""
    for nodes in (graph.nodes, opened(graph.nodes)):
        there = set(graph.inputs)
        for node in nodes:
            assert there.issuperset(node.operands), graph
            there.update(node.outputs)
        assert there.issuperset(graph.outputs), graph
    return [node.op.name for node in graph.nodes]


def silu(g, x):
    return g.call("silu", x, body=lambda x: g.call("mul", x, g.call("sigmoid", x)))


def test_a_composite_needs_a_body(g):
    with pytest.raises(ValueError, match="softmax is a composite"):
        g.call("softmax", g.input(4), dim=0)


def test_a_composite_that_returns_its_input_is_no_node(g):
    x = g.input(4)
    assert g.call("silu", x, body=lambda x: x) is x and not g.nodes


def test_dead_code_stops_at_what_is_known(g):
    a = g.call("exp", g.input(4))
    g.call("cos", a)
    b = g.call("sin", a)
    assert [node.op.name for node in without_dead_code(g.nodes, [b])] == ["exp", "sin"]
    assert [node.op.name for node in without_dead_code(g.nodes, [b], known={a})] == ["sin"]
    assert without_dead_code(g.nodes, [b], known={b}) == []


@rewrite
def cancel_negations(node, g):
    inner = g.producer(node.inputs[0])
    return inner.inputs[0] if node.op.name == "neg" and inner and inner.op.name == "neg" else None


@pytest.mark.parametrize("count", range(6))
def test_replacements_build_on_each_other(g, count):
    y = g.input(4)
    for _ in range(count):
        y = g.call("neg", y)
    assert names(cancel_negations(g.graph(y))) == ["neg"] * (count % 2)


def test_a_body_follows_the_replacement_of_an_operand(g):
    x = g.input(4)
    graph = cancel_negations(g.graph(silu(g, g.call("neg", g.call("neg", x)))))
    assert names(graph) == ["silu"] and [node.inputs[0] for node in walk(graph.nodes)] == [x, x, x]


def test_a_replacement_must_be_like_what_it_replaces(g):
    @rewrite
    def skip_sums(node, g):
        return node.inputs[0]

    with pytest.raises(ValueError, match=r"skip_sums: sum gives float32\[1\], but its replacement float32\[4\]"):
        skip_sums(g.graph(g.call("sum", g.input(4), dims=(0,))))


def test_a_pass_leaves_its_graph_as_it_was(g):
    x, weight = g.input(4, 4), g.input(4, 4)
    y = g.call("add", g.call("matmul", silu(g, x), silu(g, g.call("reshape", x, shape=(4, 4)))), x)
    g.update(weight, g.call("mul", weight, 0.5))
    graph = g.graph(y, g.call("cast", weight, dtype=bfloat16))
    changed = []
    for run in PASSES:
        text, result = str(graph), run(graph)
        assert str(graph) == text and names(result)
        changed.append(str(result) != text)
        graph = result
    assert changed == [run is not choose_kernels for run in PASSES]


def test_composites_open_all_the_way_down(g):
    y = g.call("relu", g.input(4), body=lambda x: g.call("neg", silu(g, x)))
    assert names(g.graph(y)) == ["relu"]
    assert names(open_composites(g.graph(y))) == ["sigmoid", "mul", "neg"]


@pytest.mark.parametrize(
    ("in_compiled", "before", "after", "wanted"),
    [
        ("alone", None, None, ["silu"]),
        ("alone", "exp", None, ["exp", "sigmoid", "mul"]),
        ("alone", None, "exp", ["sigmoid", "mul", "exp"]),
        ("always", "exp", "exp", ["exp", "silu", "exp"]),
        ("never", None, None, ["sigmoid", "mul"]),
    ],
)
def test_a_kernel_is_chosen_where_nothing_would_fuse(g, registries, in_compiled, before, after, wanted):
    register_kernel("silu", "cpu", lambda x: x, in_compiled=in_compiled)
    x = g.input(4)
    y = silu(g, g.call(before, x) if before else x)
    graph = choose_kernels(open_composites(g.graph(g.call(after, y) if after else y)))
    assert names(graph) == wanted and not any(node.body for node in graph.nodes)


def test_only_true_identities_are_dropped(g):
    x = g.input(4, 4)
    same = [g.call("cast", x, dtype=float32), g.call("permute", x, dims=(0, 1)), g.call("cat", x, dim=0)]
    other = [g.call("cast", x, dtype=int64), g.call("permute", x, dims=(1, 0)), g.call("exp", x)]
    assert drop_identities(g.graph(*same, *other)).outputs == [x, x, x, *other]


def test_only_equal_nodes_are_shared(g):
    x = g.input(4)
    products = [g.call("mul", x, number) for number in (0.0, -0.0, 0.0, float("nan"), float("nan"))]
    graph = share_subexpressions(g.graph(*(g.call("exp", y) for y in products)))
    assert [graph.outputs.index(y) for y in graph.outputs] == [0, 1, 0, 3, 3] and len(names(graph)) == 6


def test_only_updated_weights_get_a_16_bit_copy(g):
    trained, frozen = g.input(4), g.input(4)
    rounded = [g.call("cast", weight, dtype=bfloat16) for weight in (trained, frozen)]
    g.update(trained, new := g.call("mul", trained, 0.5))
    graph = keep_half_weights(g.graph(g.call("add", *rounded), g.call("cast", trained, dtype=int64)))
    assert names(graph) == ["cast", "mul", "add", "cast", "cast"]
    assert graph.inputs == [trained, frozen, rounded[0]] and graph.updates[1] == Update(rounded[0], 3, (trained,))
    assert graph.nodes[-1].inputs == (new,) and graph.nodes[-1].outputs == (graph.outputs[3],)


def test_a_matmul_takes_the_add_that_follows_it(g):
    a, b = g.input(6, 6), g.input(6, 6)
    y = g.call("add", g.call("reshape", g.call("matmul", a, b), shape=(2, 3, 6)), bias := g.input(6))
    graph = add_epilogues(g.graph(y))
    assert names(graph) == ["matmul"] and graph.nodes[0].inputs == (a, b, bias)
    assert [node.op.name for node in graph.nodes[0].body] == ["matmul", "reshape", "add"]


@pytest.mark.parametrize("obstacle", ["another reader", "a later call", "a column", "an addend that would fuse"])
def test_a_matmul_leaves_an_add_that_is_better_apart(g, obstacle):
    a = g.input(6, 6)
    product, others = g.call("matmul", a, a), []
    if obstacle == "another reader":
        others.append(product)
    elif obstacle == "a later call":
        others.append(g.call("matmul", a, g.input(6, 2)))
    elif obstacle == "a column":
        a = g.input(6, 1)
    else:
        a = g.call("exp", a)
    assert "add" in names(add_epilogues(g.graph(g.call("add", product, a), *others)))


def test_constants_that_python_finds_equal_stay_apart_in_a_kernel(g):
    x = g.input(4)
    source = schedule(g.graph(g.call("div", g.call("mul", x, 0.0), g.call("mul", x, -0.0)))).source()
    assert "x_0 * 0.0f" in source and "x_0 * (-0.0f)" in source


def test_only_a_loop_that_checks_indices_is_not_vectorized(g):
    ids = g.input(64, dtype=int64)
    checked, plain = (schedule(g.graph(y)) for y in (g.call("check_index", ids, low=0, high=9), g.call("neg", ids)))
    assert [step.kernels[0].program.can_fault for step in (checked, plain)] == [True, False]
    assert ["omp simd" in step.source() for step in (checked, plain)] == [False, True]
