"""`mg.register_op`: ops from outside work at once, on every device, eager and compiled."""

import numpy as np
import pytest
from helpers import array, assert_close, gradients, leaf

import minigrad as mg

pytestmark = pytest.mark.usefixtures("registries")


def same(x):
    return x


CUBES = {
    "array code": {"forward": lambda xp, x: x * xp.square(x)},
    "NumPy only": {"forward": lambda x: np.asarray(x) ** 3},
    "Tensor code": {"forward": lambda x: x * x * x, "composite": True},
    "C expression": {"forward": lambda xp, x: x**3, "kind": "elementwise", "expression": "{0} * {0} * {0}"},
}


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16], ids=str)
@pytest.mark.parametrize("kind", CUBES)
def test_new_op(device, mode, kind, dtype):
    cube = mg.register_op("cube", infer_meta=same, backward=lambda ctx, g: 3 * g * ctx.inputs[0] ** 2, **CUBES[kind])
    x, g = leaf([1.0, 2.0], dtype), mg.tensor([1.0, -1.0], dtype)
    with mg.profile() as p:
        y, dx = gradients(lambda x: cube(x + 1) * 2, [x], g, mode)
    assert (y.tolist(), dx.tolist(), y.dtype) == ([16, 54], [24, -54], dtype)
    on_host = {"cpu": [], "cuda": ["NumPy only"], "xpu": ["array code", "NumPy only", "C expression"]}[device.type]
    assert p.fallbacks == (kind in on_host)
    assert any("cube" in name for name in p.kernels) or (kind == "Tensor code" and mode is not mg.compile)


def test_a_composite_needs_no_backward_and_fuses(device):
    swish = mg.register_op(
        "swish",
        infer_meta=lambda x, *, beta=2.0: x,
        forward=lambda x, *, beta: x * (beta * x).sigmoid(),
        composite=True,
    )
    x = mg.randn(5, requires_grad=True)
    s = 1 / (1 + np.exp(-2 * array(x)))
    assert_close(mg.autograd.grad(swish(x).sum(), x)[0], s + 2 * array(x) * s * (1 - s))
    assert mg.compile(lambda x: swish(x, beta=1.0) + 1).explain(x.detach()).launches == 1


def test_an_expression_takes_numbers_and_attributes(device, mode):
    op = mg.register_op(
        "affine_floor",
        infer_meta=lambda x, shift, *, low, negate: x,
        forward=lambda xp, x, shift, *, low, negate: xp.maximum((-x if negate else x) + shift, low),
        kind="elementwise",
        expression="fmax{f}(({negate} ? -{0} : {0}) + {1}, {low})",
    )
    x = mg.tensor([1.0, -2.0], mg.float64)
    assert mode(op)(x, 0.1, low=-np.inf, negate=True).tolist() == [-0.9, 2.1]
    assert mode(op)(x, 1, low=-0.5, negate=False).tolist() == [2, -0.5]


def test_expressions_beyond_the_plain_case(device, mode):
    def elementwise(name, expression, forward, infer_meta=lambda x, other=None, **attrs: x):
        return mg.register_op(name, infer_meta=infer_meta, forward=forward, kind="elementwise", expression=expression)

    masked = elementwise("masked", "exp{f}({0}) * {1}", lambda xp, x, m: xp.exp(x) * (1 if m is None else m))
    scaled = elementwise("scaled", "{0} * {by}", lambda xp, x, _, by: x * by)
    both = elementwise("both", "{0}", lambda xp, x: (x + 1, x + 2), lambda x: (x, x))
    x = mg.tensor([1.1, 100.0], mg.float64)
    for y in (mode(masked)(x, x > 0), mode(masked)(x)):
        assert_close(y, np.exp([1.1, 100]))
    assert mode(lambda x: scaled(x, 0, by=np.float32(2)))(x).tolist() == [2.2, 200]
    assert mode(both)(x)[1].tolist() == [3.1, 102]


def test_an_attribute_need_not_be_hashable(mode):
    op = mg.register_op("op", infer_meta=lambda x, *, of: x, forward=lambda x, *, of: x * len(of))
    step = mode(lambda x: op(x, of={1, 2}) + op(x, of={3}))
    assert [step(mg.ones(())).item() for _ in range(3)] == [3] * 3


def test_natural_mistakes_get_a_hint():
    tensor_code = mg.register_op("tensor_code", infer_meta=same, forward=lambda x: x.sigmoid())
    unsaved = mg.register_op("unsaved", infer_meta=same, forward=np.exp, backward=lambda ctx, g: g * ctx.outputs[0])
    for call, hint in [(lambda: tensor_code(mg.ones(1)), "composite=True"), (unsaved(leaf(1.0)).backward, "saves=")]:
        with pytest.raises((AttributeError, IndexError)) as caught:
            call()
        assert hint in caught.value.__notes__[0]


def test_several_outputs_of_which_one_is_unused(device, mode):
    def backward(ctx, g_sin, g_cos, g_sign):
        assert g_sign is None
        return g_sin * ctx.outputs[1] - g_cos * ctx.outputs[0]

    sincos = mg.register_op(
        "sincos",
        infer_meta=lambda x: (x, x, x.with_dtype(mg.bool)),
        forward=lambda xp, x: (xp.sin(x), xp.cos(x), x > 0),
        backward=backward,
        saves="outputs",
    )
    x, g = leaf([0.5, -1.0]), mg.tensor([2.0, -3.0])
    assert_close(gradients(lambda x: sincos(x)[1], [x], g, mode)[1], -array(g) * np.sin(array(x)))
    assert mode(lambda x: sincos(x)[2])(x.detach()).tolist() == [True, False]


@pytest.fixture(params=[False, True], ids=["arrays", "tensors"])
def mixture(request, registries):
    """sum(weights[i] * xs[i]) * scale + bias, with a list, an optional input and an attribute."""

    def forward(weights, xs, bias, *, scale):
        total = sum(weights[i] * x for i, x in enumerate(xs)) * scale
        return total if bias is None else total + bias

    def backward(ctx, g):
        (weights, xs, _), scaled = ctx.inputs, g * ctx.attrs["scale"]
        assert set(ctx.attrs) == {"scale"} and len(ctx.metas[1]) == len(xs)
        dxs = [scaled * weights[i] if need else None for i, need in enumerate(ctx.needs[1])]
        return mg.stack([(scaled * x).sum() for x in xs]), dxs, g

    def infer_meta(weights, xs, bias=None, *, scale=1.0):
        return xs[0]

    return mg.register_op(
        "mixture", infer_meta=infer_meta, forward=forward, backward=backward, lists=["xs"], composite=request.param
    )


def test_lists_and_optional_inputs(device, mode, mixture):
    w, a, b, bias, g = leaf([2.0, 3, 4]), leaf([1.0, 2]), mg.tensor([10.0, 20]), leaf(0.5), mg.tensor([1.0, -2])
    found = gradients(lambda w, a, bias: mixture(w, [a, b, a], bias=bias, scale=2.0), [w, a, bias], g, mode)
    assert [y.tolist() for y in found] == [[72.5, 144.5], [-6, -60, -6], [12, -24], -1]
    assert mode(lambda b: mixture(b, (b,)))(b).tolist() == [100, 200]


def test_a_list_alone(mode):
    total = mg.register_op(
        "total",
        infer_meta=lambda xs: xs[0],
        forward=lambda xp, xs: xp.sum(xs, 0),
        backward=lambda ctx, g: [g * (i + 1) for i in range(len(ctx.inputs[0]))],
        lists=["xs"],
    )
    found = gradients(lambda *xs: total(xs), [leaf([1.0]), leaf([2.0])], mg.tensor([5.0]), mode)
    assert [y.item() for y in found] == [3, 5, 10]


def test_bad_calls(mixture):
    x = mg.ones(1)
    plain = mg.register_op("plain", infer_meta=lambda x, mode=None, *, other=None: x, forward=lambda *args, other: 0)
    for words, call in [
        ("mixture: missing a required argument: 'xs'", lambda: mixture(x)),
        ("mixture: got an unexpected keyword", lambda: mixture(x, [x], scael=2)),
        ("xs must be a list of tensors", lambda: mixture(x, x)),
        ("expected a tensor, got str", lambda: mixture(x, ["x"])),
        (r"names it in register_op\(lists=", lambda: plain([x, x])),
        ("attributes are keyword-only", lambda: plain(x, "fast")),
        ("other is an attribute", lambda: plain(x, other=x)),
    ]:
        with pytest.raises(TypeError, match=words):
            call()


def test_registering_twice_is_an_error_unless_asked_for(mode):
    twice = mg.register_op("twice", infer_meta=same, forward=lambda x: x * 2)
    mg.register_kernel(twice, "cpu", lambda x: x + x)
    step, x = mode(twice), mg.tensor([1.0])
    with pytest.raises(ValueError, match="already is an op named 'twice'; replace=True"):
        mg.register_op("twice", infer_meta=same, forward=lambda x: x * 3)
    assert step(x).item() == 2
    mg.register_op("twice", infer_meta=same, forward=lambda x: x * 3, replace=True)
    assert step(x).item() == 3  # neither the old kernel nor the old plan


@pytest.mark.parametrize("name", ["matmul", "add"])
def test_replacing_a_built_in_op(device, mode, name):
    x = mg.full((2, 2), 3.0)
    mg.register_op(name, infer_meta=lambda a, b: a, forward=lambda xp, a, b: a - 2 * b, replace=True)
    assert mode(getattr(mg, name))(x, x).tolist() == [[-3, -3]] * 2


def test_bad_registrations_change_nothing():
    for exception, words, options in [
        (ValueError, "ASCII identifier", {"name": "a b"}),
        (TypeError, "forward must be a function", {"forward": None}),
        (TypeError, "backward must be a function", {"backward": "auto"}),
        (TypeError, "unexpected keyword argument 'compsite'", {"compsite": True}),
        (ValueError, "saves must be one of", {"saves": "input"}),
        (ValueError, "autocast must be one of", {"autocast": "half"}),
        (ValueError, "go together", {"kind": "elementwise"}),
        (ValueError, "lists must be", {"lists": "x"}),
        (ValueError, r"names among \['x'\]", {"lists": ["xs"]}),
        (TypeError, "dtypes must be a list", {"dtypes": mg.float32}),
    ]:
        with pytest.raises(exception, match=words):
            mg.register_op(**{"name": "exp", "infer_meta": same, "forward": same, "replace": True, **options})
    assert mg.zeros(()).exp().item() == 1


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (r"promised float32\[3\], but forward gave float32\[2\]", {"forward": lambda x: x[1:]}),
        ("promised 1 results, but forward gave 2", {"forward": lambda x: (x, x)}),
        ("forward gave a NoneType", {"forward": lambda x: None}),
        ("Tensor code needs composite=True", {"forward": lambda x: mg.tensor(x)}),
        ("forward gave a ndarray", {"forward": lambda x: np.ones(3), "composite": True}),
        ("infer_meta must give a Meta", {"infer_meta": lambda x: x.shape}),
        ("x.with_shape", {"infer_meta": lambda x: mg.Meta([3], x.dtype, "cpu")}),
    ],
)
def test_a_broken_promise_is_caught(mode, words, options):
    wrong = mg.register_op("wrong", **{"infer_meta": same, "forward": same, **options})
    with pytest.raises(RuntimeError, match=words):
        mode(wrong)(mg.ones(3))


@pytest.mark.parametrize(
    "backward", [lambda ctx, g: g, lambda ctx, g: [g], lambda ctx, g: None, lambda ctx, g: (g, g, g)]
)
def test_a_backward_must_give_a_gradient_for_each_input(mode, backward):
    op = mg.register_op("plus", infer_meta=lambda x, y: x, forward=lambda x, y: x + y, backward=backward)
    x, y = leaf(1.0), leaf(2.0)
    with pytest.raises(RuntimeError, match="plus: backward must give a gradient or None for each of its 2 inputs"):
        mode(op)(x, y).backward()
    assert x.grad is None and y.grad is None


def test_a_backward_must_not_forget_the_input_after_a_list():
    parts = {"infer_meta": lambda xs, y: y, "forward": lambda xs, y: sum(xs) + y, "backward": lambda ctx, g: ([g, g],)}
    with pytest.raises(RuntimeError, match="total: backward must give a gradient or None for each"):
        mg.register_op("total", lists=["xs"], **parts)([leaf(1.0), leaf(2.0)], leaf(3.0)).backward()


def test_a_backward_may_leave_out_an_integer_input_at_the_end():
    parts = {"infer_meta": lambda x, n: x, "forward": lambda x, n: x * n.astype(x.dtype)}
    times = mg.register_op("times", backward=lambda ctx, g: g * ctx.inputs[1], **parts)
    assert mg.autograd.grad(times(x := leaf(1.0), mg.tensor(3)), x)[0].item() == 3


def test_a_backward_must_give_tensors():
    op = mg.register_op("op", infer_meta=same, forward=np.negative, backward=lambda ctx, g: -g.numpy())
    with pytest.raises(TypeError, match="op: backward must give tensors"):
        op(leaf(1.0)).backward()
