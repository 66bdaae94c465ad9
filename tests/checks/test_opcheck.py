"""`mg.opcheck` passes what is right, and names what is wrong with an input small enough to read."""

import collections
import itertools

import numpy as np
import pytest
from helpers import NOT_ON_XPU
from user_kernels import source

import minigrad as mg

pytestmark = pytest.mark.usefixtures("registries")


def scaled(**changes):
    """x * w², for x [N, D] and w [D]."""

    def infer_meta(x, w):
        if x.shape[1:] != w.shape:
            raise ValueError("scaled: x must be [N, D] and w [D]")
        return x

    def backward(ctx, g):
        x, w = ctx.inputs
        return g * w * w, 2 * g * x * w

    parts = {"infer_meta": infer_meta, "forward": lambda xp, x, w: x * w * w, "backward": backward}
    return mg.register_op("scaled", **parts | changes)


def failure(op, args=None, **options):
    with pytest.raises(mg.OpcheckError) as caught:
        mg.opcheck(op, args or (mg.randn(40, 30), mg.randn(30)), **options)
    return caught.value


def shapes(error):
    return [x.shape for x in error.call[0]]


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16], ids=str)
def test_a_right_op_passes(device, dtype):
    notes = mg.opcheck(scaled(), (mg.randn(40, 30).to(dtype), mg.randn(30).to(dtype)), reference=lambda x, w: x * w**2)
    assert list(notes) == ["meta", "forward", "gradients", "kernel", "compiled"]
    assert not any("skipped" in note for note in notes.values())


def test_built_in_functions_pass(device):
    q = mg.randn(2, 3, 2, 4)
    assert "rope by 'built-in" in mg.opcheck(mg.rope, (q, q * 2), {"pairing": "half"})["kernel"]
    assert mg.opcheck(lambda x: x.topk(2), q)["meta"] == "float32[2, 3, 2, 2], int64[2, 3, 2, 2]"
    assert "skipped" in mg.opcheck("add", (q.long(), 1))["gradients"]


@pytest.mark.parametrize(
    ("culprit", "backward"),
    [
        (1, lambda ctx, g: (g * ctx.inputs[1] ** 2, g * ctx.inputs[0] * ctx.inputs[1])),  # no factor 2
        (0, lambda ctx, g: (mg.ones_like(g) * ctx.inputs[1] ** 2, None)),  # right only if g is all ones
        (1, lambda ctx, g: (g * ctx.inputs[1] ** 2, None)),  # one is missing
    ],
)
def test_a_wrong_backward(device, culprit, backward):
    error = failure(op := scaled(backward=backward))
    assert (error.check, shapes(error)) == ("gradients", [(1, 1), (1,)])
    assert f"scaled fails the gradients check: the gradient of input tensor {culprit}[" in str(error)
    assert "by finite differences\nfor\n  argument 0 = float32[1, 1] [[" in str(error)
    assert failure(op, error.call[0]).check == "gradients"


def test_a_backward_that_is_wrong_in_one_element_of_many():
    op = mg.register_op(
        "op", infer_meta=lambda x: x, forward=lambda x: 2 * x, backward=lambda ctx, g: 2 * g * (ctx.inputs[0] != 777)
    )
    assert failure(op, (mg.arange(1000.0),)).call[0][0].tolist() == [777]


@pytest.mark.parametrize(
    ("infer_meta", "words", "smallest"),
    [
        (lambda x, w: x.with_shape(x.shape[::-1]), "promised float32[", 2),
        (lambda x, w: x.with_dtype(mg.float64), "promised float64[1, 1], but forward gave float32[1, 1]", 1),
        (lambda x, w: (x, w), "promised 2 results", 1),
    ],
)
def test_a_wrong_infer_meta(device, infer_meta, words, smallest):
    error = failure(scaled(infer_meta=infer_meta))
    assert (error.check, words in str(error), error.call[0][0].numel()) == ("meta", True, smallest)


def test_a_wrong_forward():
    count = itertools.count()
    for forward, words in [
        (lambda x, w: x * w, "by forward, but"),
        (lambda x, w: np.multiply(x, w * w, out=x), "wrote to input tensor 0"),
        (lambda x, w: x * w * w + next(count), "at the second call"),
        (lambda x, w: x.ravel("K").reshape(x.shape) * w * w, "for transposed inputs"),
        (lambda x, w: x.no_such_method(), "it raised AttributeError"),
    ]:
        error = failure(scaled(forward=forward, replace=True), reference=lambda x, w: x * w * w)
        assert (error.check, words in str(error)) == ("forward", True), str(error)


def test_a_kernel_that_ignores_strides(device):
    def program(cores, x, w, y):
        flat = x.as_strided(x.shape, y.strides)  # a core program has to go out of its way for this
        for tile in cores.tiles(x.shape, 100):
            tile.store(y, tile.load(flat) * tile.load(w) ** 2)

    op = scaled()
    parts = "const float* x, const float* w, float* y, int d", "y[i] = x[i] * w[i % d] * w[i % d];"

    def in_c(strided):
        return source(device, *parts, lambda x, w, y: [y.numel, x, w, y, w.numel], strided=strided)

    mg.register_kernel(op, device, mg.xpu.CoreProgram(program) if device == "xpu" else in_c(strided=True))
    error = failure(op)
    assert (error.check, shapes(error)) == ("kernel", [(2, 1), (1,)])
    assert f"on {device} for sliced inputs, but" in str(error)
    if device != "xpu":
        mg.register_kernel(op, device, in_c(strided=False))
        assert "scaled by 'step in C" in mg.opcheck(op, *error.call, device=device)["kernel"]


@NOT_ON_XPU
def test_other_wrong_kernels(device):
    op = scaled()
    for kernel, words in [
        (lambda x, w: x * w, "for contiguous inputs"),
        (lambda x, w: device.xp.multiply(x, w * w, out=x), "wrote to input tensor 0"),
        (lambda x, w: (x * w * w).T, "infer_meta promised"),
    ]:
        mg.register_kernel(op, device, kernel)
        error = failure(op)
        assert (error.check, words in str(error)) == ("kernel", True), str(error)


@NOT_ON_XPU
def test_a_wrong_kernel_of_a_gradient_op(device):
    mg.register_kernel("clip_grad", device, lambda g, x, low, high: g)
    error = failure(mg.clip, (mg.randn(50), 0, 1))
    assert (error.check, "gradient of input tensor 0[0] is" in str(error)) == ("kernel", True)


def test_a_kernel_that_declines_is_mentioned():
    mg.register_kernel(op := scaled(), "cpu", pytest.fail, dtypes=[mg.float16], name="half")
    assert "'half' declined: it takes float16" in mg.opcheck(op, (mg.randn(2, 3), mg.randn(3)))["kernel"]


@NOT_ON_XPU
def test_a_wrong_expression_fails_only_when_compiled(device):
    error = failure(scaled(kind="elementwise", expression="{0} * {1}"), (mg.randn(2, 2), mg.randn(2)))
    assert (error.check, "compiled, but" in str(error)) == ("compiled", True)


def test_an_op_without_float64_or_without_a_backward():
    def only_float32(x, w):
        if x.dtype is not mg.float32:
            raise TypeError("float32 only")
        return x

    args = mg.randn(4, 3), mg.randn(3)
    assert "in float32" in mg.opcheck(scaled(infer_meta=only_float32), args)["gradients"]
    wrong = scaled(infer_meta=only_float32, backward=lambda ctx, g: (g, g), replace=True)
    assert failure(wrong, args).check == "gradients"
    assert "no backward" in mg.opcheck(scaled(backward=None, replace=True), args)["gradients"]


@pytest.mark.parametrize(
    ("layout", "misread"),
    [
        ("transposed", lambda x: x.flags.f_contiguous and not x.flags.c_contiguous),
        ("reversed", lambda x: min(x.strides) < 0),
        ("broadcast", lambda x: 0 in x.strides and len(x) > 1),
    ],
)
def test_a_kernel_that_is_wrong_in_one_layout(layout, misread):
    mg.register_kernel(op := scaled(), "cpu", lambda x, w: x * w * w + misread(x))
    assert f"for {layout} inputs" in str(failure(op))


def test_small_wrong_results_do_not_pass():
    mg.register_kernel("softmax", "cpu", lambda x, *, dim: np.zeros_like(x))
    assert failure(lambda x: x.softmax(-1), (mg.rand(2, 4096).bfloat16(),)).check == "kernel"
    tiny = scaled(forward=lambda x, w: x * w * w * 1e-9, backward=lambda ctx, g: (g * 0, g * 0))
    assert failure(tiny).check == "gradients"

    def float32_only(x):
        if x.dtype is not mg.float32:
            raise TypeError("float32 only")
        return x.with_shape(())

    def half_the_gradient(ctx, g):
        return g * ctx.inputs[0] / ctx.inputs[0].numel()

    power = mg.register_op(
        "power", infer_meta=float32_only, forward=lambda x: (x * x).mean(), backward=half_the_gradient
    )
    assert failure(power, (mg.randn(64, 64),)).check == "gradients"


def test_right_ops_at_awkward_points_pass():
    def tanh(name, dtypes, forward):
        def infer_meta(x):
            if x.dtype not in dtypes:
                raise TypeError(name)
            return x

        backward = {"backward": lambda ctx, g: g * (1 - ctx.outputs[0].float() ** 2), "saves": "outputs"}
        return mg.register_op(name, infer_meta=infer_meta, forward=forward, **backward)

    narrow = tanh("narrow", [mg.float32, mg.float64], lambda x: np.tanh(x.astype(np.float32)).astype(x.dtype))
    for function, x in [
        (lambda x: x + 1, mg.tensor([1e6, 2e6])),
        (mg.log, mg.tensor([1e-5, 1.0])),
        (lambda x: x**3, mg.zeros(2)),
        (lambda x: x.softmax(0).sum(), mg.randn(7)),  # its gradient is nothing but rounding
        (lambda x: (x - x.mean()).sum(), mg.randn(50)),
        (tanh("halves", [mg.bfloat16], np.tanh), mg.randn(3, 5).bfloat16()),
        (narrow, mg.randn(3, 5)),
    ]:
        assert "finite differences" in mg.opcheck(function, x, device="xpu")["gradients"]


def test_bugs_that_need_a_large_input_or_threads_are_found_from_a_small_one():
    def per_tile(cores, x, y):
        for tile in cores.tiles(x.shape, cores.room(x, y)):
            tile.store(y, np.cumsum(tile.load(x), -1))

    op = mg.register_op("cumsum", infer_meta=lambda x: x, forward=lambda x: np.cumsum(x, -1))
    mg.register_kernel(op, "xpu", mg.xpu.CoreProgram(per_tile))
    error = failure(op, (mg.rand(2, 5),), device="xpu")
    assert (error.check, shapes(error)) == ("kernel", [(1, 1025)])
    code = "void f(float* y, int n, int me, int threads) { for (int i = 0; i < n; i++) y[i] = i < n / threads; }"
    mg.register_kernel("exp", "cpu", mg.CSource(code, "f", lambda x, y: [y, y.numel], parallel=True))
    assert failure(mg.exp, (mg.zeros(6),)).check == "kernel"


def test_what_is_wrong_only_in_a_compiled_gradient_or_a_replay(monkeypatch):
    twice = mg.register_op(
        "twice", infer_meta=lambda x: x, forward=lambda x: 2 * x, kind="elementwise", expression="{0}"
    )
    op = mg.register_op("op", infer_meta=lambda x: x, forward=lambda x: 2 * x, backward=lambda ctx, g: twice(g))
    error = failure(op, (mg.randn(3),))
    assert (error.check, "the gradient of input tensor 0[0]" in str(error)) == ("compiled", True)
    seen = collections.Counter()

    def wears_out(x):  # only a compiled step's arrays stay where they are
        seen[id(x.base)] += x.base is not None and kept.setdefault(id(x.base), x.base).dtype == np.uint8
        return 2 * x + (seen[id(x.base)] > 2)

    kept = {}
    for module in ("tracing.errors", "tracing.call_trace"):  # as for C, whose state cannot be seen
        monkeypatch.setattr(f"minigrad.jit.{module}.users_code", lambda call: None)
    mg.register_kernel(op := mg.register_op("other", infer_meta=lambda x: x, forward=lambda x: 2 * x), "cpu", wears_out)
    assert "at the second compiled call" in str(failure(lambda x: op(x + 1), (mg.randn(3),)))


def test_a_bad_call_is_the_callers_error_and_a_random_function_says_so():
    with pytest.raises(TypeError, match="topk: too many positional"):
        mg.opcheck("topk", (mg.randn(3), 2))
    assert "at the second call" in str(failure(mg.nn.functional.dropout, (mg.randn(100),)))
    op = mg.register_op("times", infer_meta=lambda x, *, by=3: x, forward=lambda x, *, by: x * by)
    assert "reference" in mg.opcheck(op, mg.randn(3), reference=lambda x, by: by * x)["forward"]
