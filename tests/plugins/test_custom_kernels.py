"""`mg.register_kernel` in each language, `mg.which_kernel` and `mg.disable_kernels`."""

import threading

import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, assert_close
from operands import LAYOUTS, Operand, launched
from user_kernels import source

import minigrad as mg
from minigrad.devices.cache import cache_folder

pytestmark = pytest.mark.usefixtures("registries")


def plus_100(device):
    """A kernel for an op of one input that is wrong on purpose, so that its results show where it ran."""
    if device != "xpu":
        return source(
            device, "const T* x, T* y", "y[i] = T_write(T_read(x[i]) + 100);", lambda x, y, **_: [y.numel, x, y]
        )

    def program(cores, x, y, **attrs):
        for tile in cores.tiles(x.shape, 64):
            tile.store(y, tile.load(x) + 100)

    return mg.xpu.CoreProgram(program)


@pytest.mark.parametrize("op", ["exp", "relu", "flip"])
def test_a_source_kernel_for_a_built_in_op_runs_inside_the_step(device, op):
    x, call = mg.tensor([[-1.0, 2.0]]), {"exp": mg.exp, "relu": mg.relu, "flip": lambda x: x.flip(1)}[op]
    step = mg.compile(lambda x: call(x * 2) * 3)
    before = step(x).tolist()
    kernel = mg.register_kernel(op, device, plus_100(device), dtypes=[mg.float32, mg.bfloat16])
    for dtype in (mg.float32, mg.bfloat16):
        assert call(x.to(dtype)).tolist() == [[99, 102]]
        assert step(x.to(dtype)).tolist() == [[294, 312]]
    assert (step.explain(x).host_calls, step.explain(x).launches, launched(lambda: step(x))[op]) == (0, 3, 1)
    assert_close(step(x.half()), before, 1e-2)
    kernel.remove()
    assert step(x).tolist() == before


@pytest.mark.parametrize(("in_compiled", "alone", "beside"), [("always", 100, 200), ("alone", 100, 2), ("never", 1, 2)])
def test_in_compiled_for_a_primitive(device, in_compiled, alone, beside):
    mg.register_kernel("exp", device, plus_100(device), in_compiled=in_compiled)
    x = mg.zeros(3)
    found = [f(x)[0].item() for f in (mg.exp, mg.compile(mg.exp), mg.compile(lambda x: x.exp() * 2))]
    assert found == [100, alone, beside]


@NOT_ON_XPU
def test_a_users_matmul_comes_before_the_backends(device, mode):
    x, calls = mg.ones(2, 2), []
    python = mg.register_kernel("matmul", device, lambda a, b: calls.append(1) or a * 7)
    assert (mode(mg.matmul)(x, x)[0, 0].item(), len(calls)) == (7, 1)
    python.remove()
    kernel = source(device, "const float* a, float* c", "c[i] = a[i] * (i + 1);", lambda a, b, c: [c.numel, a, c])
    mg.register_kernel("matmul", device, kernel)
    assert mode(lambda x: x.T @ x)(mg.tensor([[1.0, 2], [3, 4]])).tolist() == [[1, 6], [6, 16]]


@NOT_ON_XPU
@pytest.mark.parametrize("strided", [False, True])
def test_any_layout(device, mode, strided):
    """clip's built-in kernel writes in its input's order. A user's is always given a contiguous result."""
    kernel = source(
        device,
        "const float* x, float* y, const int64_t* shape, const int64_t* strides, float low",
        "y[i] = fmaxf(low, x[i / shape[1] * strides[0] + i % shape[1] * strides[1]]);"
        if strided
        else "y[i] = fmaxf(low, x[i]);",
        lambda x, low, high, y: [y.numel, x, y, x.shape, x.strides, low],
        strided=strided,
    )
    mg.register_kernel("clip", device, kernel)
    operands = [Operand(np.random.default_rng(2), (5, 7), mg.float32, layout) for layout in LAYOUTS]
    for x, y in zip(operands, mode(lambda: [each().clip(-0.5, 0) for each in operands])(), strict=True):
        assert_close(y, np.maximum(x.values, -0.5), 0, x.layout)


def test_lists_optional_inputs_and_several_outputs(device, mode):
    def infer_meta(xs, bias=None, *, weights):
        return xs[0], xs[0].with_dtype(mg.int32)

    def program(cores, xs, bias, y, count, *, weights):
        for tile in cores.tiles(y.shape, 16):
            total = sum(w * tile.load(x) for w, x in zip(weights, xs, strict=True))
            tile.store(y, total if bias is None else total + tile.load(bias))
            tile.store(count, len(xs))

    kernel = source(
        device,
        "const float** xs, const double* weights, int count, const float* bias, float* y, int32_t* counts",
        "y[i] = bias ? bias[i] : 0; for (int j = 0; j < count; j++) y[i] += weights[j] * xs[j][i]; counts[i] = count;",
        lambda xs, bias, y, counts, *, weights: [y.numel, xs, weights, len(xs), bias, y, counts],
    )
    mix = mg.register_op("mix", infer_meta=infer_meta, forward=pytest.fail, lists=["xs"])
    kernel = mg.xpu.CoreProgram(program) if device == "xpu" else kernel
    mg.register_kernel(mix, device, kernel, accepts=lambda xs, bias, *, weights: len(xs) == len(weights))
    a, b = mg.tensor([1.0, 2]), mg.tensor([10.0, 20])
    assert [y.tolist() for y in mode(mix)([a, b, a], weights=[0.5, 2, 1])] == [[21.5, 43], [3, 3]]
    assert [y.tolist() for y in mode(mix)([a], b, weights=(-1.0,))] == [[9, 18], [1, 1]]


def test_threads_share_a_parallel_c_kernel(mode):
    code = "void who(float* y, int n, int me, int threads) { for (int i = me; i < n; i += threads) y[i] = me; }"
    mg.register_kernel("exp", "cpu", mg.CSource(code, "who", lambda x, y: [y, y.numel], parallel=True))
    y = array(mode(mg.exp)(mg.ones(1 << 20)))
    assert y.max() > 0 and (y == np.arange(1 << 20) % (y.max() + 1)).all()


def test_a_cuda_kernel_with_its_own_grid_and_shared_memory(gpu, mode):
    code = """
    __global__ void reverse(const float* x, float* y, int width) {
      extern __shared__ float row[];
      const int at = (blockIdx.y * gridDim.x + blockIdx.x) * width + threadIdx.x;
      row[threadIdx.x] = x[at];
      __syncthreads();
      y[at] = row[width - 1 - threadIdx.x];
    }"""
    sizes = {"grid": lambda x, y: x.shape[:2], "block": lambda x, y: x.shape[2], "shared_bytes": 4096}
    mg.register_kernel("exp", gpu, mg.CudaSource(code, "reverse", lambda x, y: [x, y, x.shape[2]], **sizes))
    step = mode(lambda x: (x + 1).exp())
    for _ in range(3):
        x = mg.randn(3, 5, 100, device=gpu)
        assert_close(step(x), array(x)[..., ::-1] + 1)
    with pytest.raises(ValueError, match="block must be from 1"):
        step(mg.randn(1, 1, 2000, device=gpu))


@NOT_ON_XPU
def test_new_sizes_compile_nothing_and_empty_inputs_are_declined(device):
    mg.register_kernel("exp", device, plus_100(device))
    assert mg.zeros(()).exp().item() == 100
    files = set(cache_folder().iterdir())
    assert [mg.zeros(n, 3).exp().numpy().sum() for n in (1, 5, 0)] == [300, 1500, 0]
    assert not any(
        b"user_step" in path.read_bytes() for path in set(cache_folder().iterdir()) - files if path.is_file()
    )
    assert "an input is empty" in str(mg.which_kernel(mg.exp, mg.zeros(0)))


@NOT_ON_XPU
@pytest.mark.parametrize(
    ("exception", "words", "parameters", "statement", "arguments"),
    [
        (RuntimeError, r"step.1.*(undeclared|undefined)", "float* y", "y[i] = oops;", lambda x, y: [1, y]),
        (
            RuntimeError,
            r"step in \w+ does not compile for exp\(float32\)",
            "double* y",
            "y[i] = 0;",
            lambda x, y: [1, y],
        ),
        (RuntimeError, "the call of step", "float* x", "x[i] = 0;", lambda x, y: [1, x]),
        (RuntimeError, "too few", "float* y, int more", "y[i] = 0;", lambda x, y: [1, y]),
        (TypeError, "an argument must be", "float* y", "y[i] = 0;", lambda x, y: [1, "y"]),
        (TypeError, "must give a list", "float* y", "y[i] = 0;", lambda x, y: y),
    ],
)
def test_a_wrong_source_is_an_error_and_no_crash(device, mode, exception, words, parameters, statement, arguments):
    kernel, x = mg.register_kernel("exp", device, source(device, parameters, statement, arguments)), mg.zeros(3)
    with pytest.raises(exception, match=words):
        mode(mg.exp)(x)
    kernel.remove()
    assert mode(mg.exp)(x).tolist() == [1, 1, 1]


@NOT_ON_XPU
def test_halves_are_not_mistaken_for_each_other_or_for_integers(device):
    x = mg.ones(2, dtype=mg.bfloat16)
    product = mg.register_op("product", infer_meta=lambda a, b: a, forward=pytest.fail)

    def with_statement(statement):
        kernel = source(device, "const T* a, const T* b, T* y", statement, lambda a, b, y: [y.numel, a, b, y])
        mg.register_kernel(product, device, kernel)

    with_statement("y[i] = T_write(T_read(a[i]) * T_read(b[i]) * 1.1f);")
    assert [product(h, h)[0].item() for h in (x, x.half())] == [1.1015625, 1.099609375]
    with pytest.raises(RuntimeError, match=r"does not compile for product\(bfloat16, float16\)"):
        product(x, x.half())
    with_statement("y[i] = a[i] * b[i];")
    with pytest.raises(RuntimeError, match="does not compile"):
        product(x, x)


@NOT_ON_XPU
def test_a_plain_loop_for_an_elementwise_op_declines_to_broadcast(device, mode):
    kernel = source(device, "const T* a, const T* b, T* y", "y[i] = a[i] - b[i];", lambda a, b, y: [y.numel, a, b, y])
    mg.register_kernel("add", device, kernel)
    x = mg.ones(2, 3)
    assert [y.sum().item() for y in mode(lambda: (x + x, x + x[0], x + 1))()] == [0, 12, 12]


@NOT_ON_XPU
def test_attributes_are_read_at_each_eager_call(device):
    def arguments(x, y, *, like):
        return [y.numel, x, y, getattr(like, "number", like)]

    class Setting:
        number = 1.0

    op, x, setting = mg.register_op("op", infer_meta=lambda x, *, like: x, forward=pytest.fail), mg.ones(()), Setting()
    mg.register_kernel(op, device, source(device, "const T* x, T* y, T s", "y[i] = copysignf(x[i], s);", arguments))
    found = [op(x, like=like).item() for like in (0.0, -0.0, 2, -2.0, setting)]
    setting.number = -1.0
    assert [*found, op(x, like=setting).item()] == [1, -1, 1, -1, 1, -1]


def test_a_python_kernels_results_are_checked(device, mode):
    mg.register_kernel("exp", device, lambda x: x[1:], name="short")
    with pytest.raises(RuntimeError, match=r"promised float32\[3\], but the kernel 'short' gave float32\[2\]"):
        mode(mg.exp)(mg.zeros(3))
    mg.register_kernel("exp", device, lambda x: "text")
    with pytest.raises(RuntimeError, match="gave a str"):
        mode(mg.exp)(mg.zeros(3))


def test_bad_registrations():
    c = mg.CSource("void f() {}", "f", list)
    for exception, words, call in [
        (ValueError, "no op named 'expo'", lambda: mg.register_kernel("expo", "cpu", abs)),
        (TypeError, "an op or its name", lambda: mg.register_kernel(np.exp, "cpu", abs)),
        (TypeError, "wrap a core program", lambda: mg.register_kernel(mg.exp, "xpu", lambda cores, x, y: None)),
        (ValueError, "unknown device", lambda: mg.register_kernel("exp", "tpu", abs)),
        (TypeError, "a CSource", lambda: mg.register_kernel("exp", "cpu", "void f() {}")),
        (TypeError, "dtypes must be a list", lambda: mg.register_kernel("exp", "cpu", abs, dtypes=mg.float32)),
        (TypeError, "minigrad type", lambda: mg.register_kernel("exp", "cpu", abs, dtypes=[np.float32])),
        (TypeError, "accepts must be", lambda: mg.register_kernel("exp", "cpu", abs, accepts=True)),
        (ValueError, "takes no kernel", lambda: mg.register_kernel("transfer", "cpu", abs)),
        (ValueError, "runs on cpu, not on cuda", lambda: mg.register_kernel("exp", "cuda", c)),
        (ValueError, "runs on the xpu", lambda: mg.register_kernel("exp", "cpu", mg.xpu.CoreProgram(abs))),
        (ValueError, "name of a function in the code", lambda: mg.CSource("void f() {}", "g", list)),
        (ValueError, "name of a function in the code", lambda: mg.CudaSource("f(); //", "f(); //", list)),
        (ValueError, "no op named", lambda: mg.disable_kernels("expo")),
    ]:
        with pytest.raises(exception, match=words):
            call()
    assert mg.which_kernel(mg.exp, mg.ones(1)).declined == []


def test_which_kernel_says_why_the_others_declined():
    never = mg.register_kernel("exp", "cpu", pytest.fail, accepts=lambda x: False, name="never")
    wide = mg.register_kernel("exp", "cpu", pytest.fail, accepts=lambda x: x.shape[0] > 4 or "short\x1b", name="wide")
    half = mg.register_kernel("exp", "cpu", pytest.fail, dtypes=[mg.float16], name="half")
    choice = mg.which_kernel("exp", mg.ones(3))
    assert (choice.route, choice.kernel, [kernel for kernel, _ in choice.declined]) == (
        "array code",
        None,
        [half, wide, never],
    )
    assert str(choice).splitlines() == [
        "exp(float32[3]) on cpu runs the op's array code",
        "  'half' declined: it takes float16, not float32",
        "  'wide' declined: short\\x1b",
        "  'never' declined: its `accepts` said no",
    ]
    assert mg.which_kernel(mg.exp, mg.ones(5).long()).kernel is wide  # it sees the call after promotion
    with mg.disable_kernels(wide):
        assert (wide, "it is switched off") in mg.which_kernel(mg.exp, mg.ones(5)).declined


def test_which_kernel_follows_decompositions_and_fallbacks():
    x = mg.ones(2, 3, device="xpu")
    choice = mg.which_kernel(mg.nn.functional.silu, x)
    assert (choice.route, [(part.op, part.route) for part in choice.parts]) == (
        "decomposition",
        [("sigmoid", "kernel"), ("mul", "kernel")],
    )
    with mg.xpu.configure(generation="kl2"), mg.strict():
        assert mg.which_kernel(mg.clip, x.bfloat16(), 0, 1).route == "fallback"
    assert mg.which_kernel(mg.sum, x, 0).op == "sum"
    mg.register_kernel("mean", "cpu", pytest.fail)
    assert "no backward rule" in str(mg.which_kernel(mg.mean, mg.ones(3, requires_grad=True)))


def test_switching_a_kernel_off_for_a_block(device, mode):
    x = mg.tensor([-1.0, 2.0])
    kernel, relu, elsewhere = mg.register_kernel("relu", device, plus_100(device)), mode(mg.relu), []
    for off in (mg.disable_kernels(kernel), mg.disable_kernels(mg.relu), mg.disable_kernels(device=device)):
        assert relu(x).tolist() == [99, 102]
        with off:
            assert relu(x).tolist() == [0, 2]
            (thread := threading.Thread(target=lambda: elsewhere.append(x.relu()))).start()
            thread.join()
    with mg.disable_kernels("relu", device="meta"):
        assert relu(x).tolist() == elsewhere[0].tolist() == [99, 102]
    assert getattr(relu, "compilations", 3) == 3  # going back needs no new plan

    @mode
    def both(x):
        with mg.disable_kernels(kernel):
            plain = x.relu()
        return x.relu() - plain

    assert both(x).tolist() == [99, 100]
