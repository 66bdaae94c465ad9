"""`mg.opcheck` passes what is right, and names what is wrong with an input small enough to read."""

import itertools

import numpy as np
import pytest
from helpers import NOT_ON_XPU
from test_custom_kernels import source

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
        (1, lambda ctx, g: g * ctx.inputs[1] ** 2),  # one is missing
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
        flat = x._window(x.shape, y.strides)  # a core program has to go out of its way for this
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
    assert "the given dtype" in mg.opcheck(scaled(infer_meta=only_float32), args)["gradients"]
    wrong = scaled(infer_meta=only_float32, backward=lambda ctx, g: (g, g), replace=True)
    assert failure(wrong, args).check == "gradients"
    assert "skipped" in mg.opcheck(scaled(backward=None, replace=True), args)["gradients"]
