"""Eager mode on row counts that are new at each call: nothing is planned, asked of cuBLASLt or compiled for them."""

import collections
import contextlib
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import NOT_ON_XPU, TOLERANCE, array, assert_close, required

import minigrad as mg
from minigrad.core import OPS, dispatch
from minigrad.core.dispatch import apply
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cuda import cublas, nvrtc
from minigrad.devices.kernels import products
from minigrad.explain.which_kernel import watching
from minigrad.nn import functional as F

TOKENS, WIDTH, EXPERTS = 600, 64, 3
SPELLINGS = ["nonzero", "where", "mask", "plus", "sorted"]


def routed(torch, spelling, x, router, experts):
    weights, chosen = (x @ router).softmax(-1).topk(2, dim=-1)
    out, linear, gelu = torch.zeros_like(x), torch.nn.functional.linear, torch.nn.functional.gelu
    if spelling == "sorted":
        parts = chosen.flatten().argsort(stable=True).split(chosen.flatten().bincount(minlength=EXPERTS).tolist())
    for e, (up, bias, down) in enumerate(experts):

        def expert(rows, up=up, bias=bias, down=down):
            return gelu(linear(rows, up, bias)) @ down

        mask = chosen == e
        if spelling == "nonzero":
            rows, slot = mask.nonzero(as_tuple=True)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])
        elif spelling == "where":
            slot, rows = torch.where(mask.T)
            out = out.index_add(0, rows, expert(x[None, rows].reshape(-1, WIDTH)) * weights[rows, slot, None])
        elif spelling == "mask":
            out[mask.any(-1)] += expert(x[mask.any(-1)]) * weights[mask].unsqueeze(1)
        elif spelling == "plus":
            rows, slot = mask.nonzero().unbind(1)
            out[rows] += expert(x.index_select(0, rows)) * weights[rows, slot].unsqueeze(1)
        else:
            out.index_add_(0, parts[e] // 2, expert(x[parts[e] // 2]) * weights.flatten()[parts[e], None])
    return out


def results(torch, spelling, seed, wrap=lambda function: function):
    """The experts' output and all the gradients. Each seed sends other numbers of tokens to the experts."""
    random = np.random.default_rng(seed)
    shapes = [(TOKENS, WIDTH), (WIDTH, EXPERTS), *[(WIDTH, WIDTH), (WIDTH,), (WIDTH, WIDTH)] * EXPERTS]
    x, router, *rest = leaves = [torch.tensor(random.normal(0, 0.2, s).astype("f"), requires_grad=True) for s in shapes]
    out = wrap(routed)(torch, spelling, x, router, [rest[i : i + 3] for i in range(0, len(rest), 3)])
    return [out, *torch.autograd.grad(out.square().sum(), leaves)]


@pytest.fixture
def work(monkeypatch):
    """Counts the plans, the compilations and the questions to cuBLASLt."""
    counts = collections.Counter()
    for owner, name in (Job, "__init__"), (runtime, "load"), (nvrtc, "load"), (cublas.Product, "algorithms"):

        def counted(*args, original=getattr(owner, name), name=name, **kwargs):  # noqa: B008
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    return counts


@NOT_ON_XPU
@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_experts_give_pytorchs_values(spelling, device):
    for seed in (0, 1):
        for got, wanted in zip(results(mg, spelling, seed), results(required("torch"), spelling, seed), strict=True):
            assert_close(got, wanted.detach().numpy(), 1e-4)


@NOT_ON_XPU
@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_experts_make_no_plans_for_new_row_counts(spelling, device, work):
    for seed in range(6):
        results(mg, spelling, seed)
    work.clear()
    for seed in range(6, 9):
        results(mg, spelling, 100 * SPELLINGS.index(spelling) + seed)
    assert work.pop("algorithms", 0) <= 3  # for a count in a new range: x wᵀ, g w and gᵀ x
    assert not work


def layers(length, dtype):
    """A norm, two Linears and a loss on a batch of this length, and all their gradients."""
    mg.manual_seed(length)
    shapes = (3, length, WIDTH), (WIDTH,), (WIDTH,), (2 * WIDTH, WIDTH), (2 * WIDTH,), (67, 2 * WIDTH), (67,)
    x, *weights = leaves = [(mg.randn(shape) * 0.2).to(dtype).requires_grad_() for shape in shapes]
    h = F.silu(F.linear(F.layer_norm(x, (WIDTH,), *weights[:2]), *weights[2:4]))
    logits = F.linear(F.dropout(h, 0.1), *weights[4:]).flatten(0, 1)
    loss = F.cross_entropy(logits, mg.arange(3 * length) % 67)
    return [loss, *mg.autograd.grad(loss, leaves)]


@NOT_ON_XPU
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "autocast"), [(mg.float32, False), (mg.float32, True), (mg.bfloat16, False)])
def test_batches_of_new_lengths_make_no_plans(dtype, autocast, device, work):
    with mg.autocast(device.type, mg.bfloat16, enabled=autocast):
        layers(215, dtype)
        work.clear()
        found = {length: layers(length, dtype) for length in (216, 233, 250)}
    assert not work
    with mg.disable_kernels(*{*OPS} - {"matmul"}):
        for got, wanted in zip(found[233], layers(233, mg.float64), strict=True):
            assert_close(got, wanted, TOLERANCE[mg.bfloat16 if autocast else dtype] * 2)


@NOT_ON_XPU
@pytest.mark.slow
def test_results_do_not_depend_on_earlier_row_counts(device):
    first = layers(233, mg.float32)
    for op in OPS.values():
        op.prepared.clear()
    products._launcher.cache_clear()
    for length in (250, 1, 700, 215):
        layers(length, mg.float32)
    for again, wanted in zip(layers(233, mg.float32), first, strict=True):
        np.testing.assert_array_equal(array(again), array(wanted))


@NOT_ON_XPU
@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_count_between_two_known_ones_is_not_prepared_and_gives_the_same_bits(autocast, device, monkeypatch):
    own = mg.Generator(device)  # `mg.manual_seed` would also run ops on the other devices

    def expert(count):
        """Its sizes include 40, 48 and 56, which are row counts too."""
        own.manual_seed(0)
        shapes = (56, 40), (48, 40), (40, 48), (56, 2)
        leaves = x, up, down, gate = [mg.randn(shape, generator=own, requires_grad=True) for shape in shapes]
        rows, slot = (count > mg.arange(112).view(2, 56).T).nonzero(as_tuple=True)
        with mg.autocast(device.type, mg.bfloat16, enabled=autocast):
            y = F.linear(F.gelu(F.linear(x[rows], up)), down) * gate[rows, slot, None]
        out = mg.zeros(56, 40).index_add_(0, rows, y)
        return [array(each) for each in (out, *mg.autograd.grad(out.square().sum(), leaves))]

    forget = mg.core.modes.kernels_changed
    counts, fresh, prepared = [40, 55, 48, 33, 56, 41, 47, 0, 43, 63, 50], {}, []
    for count in counts:
        forget()
        fresh[count] = expert(count)
    forget()
    for count in counts:
        for got, wanted in zip(expert(count), fresh[count], strict=True):
            assert_close(mg.tensor(got), wanted, 1e-2 if count > 56 else 0)  # a token that comes twice adds atomically
    expert(34), expert(38)
    monkeypatch.setattr(dispatch, "prepare", lambda op, *rest, f=dispatch.prepare: prepared.append(op) or f(op, *rest))
    expert(36)
    assert {op.name for op in prepared} <= ({"permute", "matmul"} if autocast and device.type == "cpu" else set())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32", "tf32"])
@pytest.mark.parametrize(("outputs", "width"), [(65, 128), (8, 384), (384, 128), (128, 352)])
def test_a_linears_three_products_are_right_at_every_row_count(precision, outputs, width, gpu, monkeypatch):
    """Products of -1, 0 and 1 are exact. cuBLAS splits a narrow layer's sums, in a way that depends on the count."""
    monkeypatch.setattr(mg.backends.cuda.matmul, "allow_tf32", precision == "tf32")
    dtype, xp, wide = getattr(mg, precision, mg.float32).numpy, mg.device(gpu).xp, np.dtype(np.float32)
    random, shapes = np.random.default_rng(0), [(5000, outputs), (5000, width), (outputs, width)]
    g, x, weight = host = [random.integers(-1, 2, shape).astype(wide) for shape in shapes]
    on_g, on_x, on_weight = (xp.asarray(each).astype(dtype) for each in host)
    y, dx, dw, before = xp.asarray(x @ weight.T), xp.asarray(g @ weight), 0, 0
    for rows in range(1, 5000, 13):
        dw, before = dw + np.einsum("ri,rj->ij", g[before:rows], x[before:rows]), rows
        assert np.array_equal(products.in_cublas(on_g[:rows].T, on_x[:rows], None, wide).get(), dw)
        assert (products.in_cublas(on_x[:rows], on_weight.T, None, wide) == y[:rows]).all()
        assert (products.in_cublas(on_g[:rows], on_weight, None, wide) == dx[:rows]).all()


@pytest.mark.slow
@pytest.mark.parametrize("depth", [2561, 3329, 3842, 5123, 11528, 57608])
@pytest.mark.parametrize("sizes", [(8, 384), (384, 128), (64, 64)])
def test_no_term_is_lost_at_the_depths_where_cublas_would(sizes, depth, gpu):
    a, b = (mg.ones(depth, size, dtype=mg.bfloat16, device=gpu) for size in sizes)

    def product(a, b):
        return apply("matmul", a.T, b, wide=True)

    assert (product(a, b) == depth).all() and (mg.compile(product)(a, b) == depth).all()


def test_row_counts_share_a_few_of_cublas_questions():
    rounded = {count: cublas.rounded(count) for count in range(1, 20000)}
    assert len({*rounded.values()}) < 100 and rounded[16384] == 16384 and rounded[1025] == 1279
    assert all(count <= x < 1.25 * count and (x == count or x % 2) for count, x in rounded.items())


@NOT_ON_XPU
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16, mg.float16])
@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [((), 8, 16), ((3, 7), 5, 3), ((301,), 64, 72), ((2, 650), 33, 130)]
)
def test_linear_reads_any_layout(dtype, rows, width, outputs, device):
    def layouts(*shape):
        x = (mg.randn(shape) / 4).to(dtype)
        shifted = mg.cat([x.flatten()[:1], x.flatten()])[1:].view(shape)
        return x, shifted, x.transpose(0, -1).contiguous().transpose(0, -1), x.flip(-1), x[..., :1].expand(shape)

    every = layouts(*rows, width), layouts(outputs, width), layouts(outputs), layouts(*rows, outputs)
    for *inputs, g in zip(*every, strict=True):
        leaves = [x.detach().requires_grad_() for x in inputs]
        found = [y := F.linear(*leaves), *mg.autograd.grad(y, leaves, g)]
        x, weight, bias, g = map(array, (*inputs, g))
        flat = g.reshape(-1, outputs)
        expected = x @ weight.T + bias, g @ weight, flat.T @ x.reshape(-1, width), flat.sum(0)
        for got, wanted in zip(found, expected, strict=True):
            assert got.dtype is dtype
            assert_close(got, wanted)


@NOT_ON_XPU
def test_a_linear_is_one_op_each_way(device):
    layer, x = mg.nn.Linear(8, 8), mg.ones(2, 3, 8, requires_grad=True)
    with watching() as seen:
        layer(x).backward(x.detach())
    assert [call.op for call, _ in seen] == ["linear", "linear_grad"]


def test_a_users_matmul_is_still_called_inside_a_linear(registries):
    layer, x = mg.nn.Linear(2, 3, bias=False), mg.ones(4, 2)
    assert layer(x).all()
    mg.register_kernel("matmul", "cpu", lambda a, b, wide: np.zeros((len(a), b.shape[1]), a.dtype))
    layer(x).sum().backward()
    assert not layer(x).any() and not layer.weight.grad.any()


@NOT_ON_XPU
@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_with_its_casts_gives_autocasts_values_and_two_derivatives(dtype, has_bias, device):
    x, weight, bias = (mg.randn(shape) / 4 for shape in ((5, 61, 24), (40, 24), (40,)))
    inputs = x.to(dtype).requires_grad_(), weight.requires_grad_(), bias.requires_grad_() if has_bias else None

    def run(linear):
        with mg.autocast(device.type, mg.bfloat16):
            loss = (y := linear(*inputs)).float().square().mean()
        first = mg.autograd.grad(loss, inputs[: 2 + has_bias], retain_graph=True)
        dx, dw = mg.autograd.grad(loss, inputs[:2], create_graph=True)
        return y, *first, *mg.autograd.grad(dx.float().square().sum() + dw.square().sum(), inputs[:2])

    fused = run(F.linear if device.type == "cuda" else lambda *inputs: apply("autocast_linear", *inputs)[2])
    assert fused[0].grad_fn.op.name == "autocast_linear"
    for got, wanted in zip(fused, run(lambda *inputs: apply("linear", *inputs)), strict=True):
        assert got.dtype is wanted.dtype and np.abs(array(got) - array(wanted)).max() < np.abs(array(wanted)).max() / 64


@NOT_ON_XPU
@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("half", "shapes"),
    [
        (mg.bfloat16, [(37, 24), (37, 1)]),
        (mg.bfloat16, [(0, 24), (0, 1)]),
        (mg.bfloat16, [(37, 1), (37, 24)]),
        (mg.bfloat16, [(5, 1), (5, 1)]),
        (mg.float16, [(3, 7, 1001), (3, 7, 1)]),
        (mg.float16, [(6, 6), (6,)]),
    ],
)
def test_operands_of_two_dtypes_give_the_values_and_two_derivatives_of_a_cast(op, order, half, shapes, device):
    x, y = mg.randn(shapes[0]).to(half).requires_grad_(), mg.randn(shapes[1], requires_grad=True)

    def run(function):
        loss = (z := function(*(x, y)[::order])).square().sum() / 64
        first = mg.autograd.grad(loss, (x, y), retain_graph=True)
        dx, dy = mg.autograd.grad(loss, (x, y), create_graph=True)
        return z, *first, *mg.autograd.grad(dx.float().square().sum() + dy.sum(), (x, y))

    fused = run(getattr(mg.Tensor, op) if device.type == "cuda" else lambda a, b: apply(f"mixed_{op}", a, b))
    assert fused[0].grad_fn.op.name == f"mixed_{op}"
    for got, wanted in zip(fused, run(lambda a, b: apply(op, a.float(), b.float())), strict=True):
        tolerance = np.abs(array(wanted)).max(initial=0) * (1e-5 if got.dtype is mg.float32 else 1 / 64)
        assert got.meta == wanted.meta and np.abs(array(got) - array(wanted)).max(initial=0) <= tolerance


@pytest.mark.slow
def test_rows_of_any_count_and_layout_are_scaled_on_the_gpu(gpu):
    for rows in (300, 500, 400, 401, 5000):
        x, scale = mg.randn(40, rows).bfloat16().requires_grad_(), mg.randn(rows, 2, requires_grad=True)
        g, y = mg.randn(rows, 40), x.T * scale[:, 1:]
        assert y.stride() == (x.T.float() * scale[:, 1:]).stride()
        y.backward(g)
        assert mg.equal(x.grad.T, (g * scale[:, 1:]).bfloat16())
        assert np.allclose(array(scale.grad)[:, 1], (array(g) * array(x).T).sum(1), atol=1e-4)


def test_pieces_of_a_split_on_the_gpu_are_views(gpu):
    x = mg.arange(24.0).view(2, 4, 3).requires_grad_()
    y = x * 1
    first, empty, last = y.transpose(0, 1).split([1, 0, 3])
    last.mul_(2)
    y[:, 0] += 1
    assert empty.shape == (0, 2, 3) and first.tolist() == [[[1, 2, 3], [13, 14, 15]]]
    assert np.array_equal(array(y)[:, 1:], 2 * array(x)[:, 1:])
    last.sum().backward()
    assert x.grad[0, :, 0].tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float64, mg.bool])
@pytest.mark.parametrize(
    ("count", "shape", "dim"), [(3, (5, 7, 48), 2), (16, (9, 3, 16), 1), (1, (32,), 0), (2, (1027, 16), 0)]
)
def test_cat_of_equal_parts_on_the_gpu(count, shape, dim, dtype, gpu):
    parts = [mg.randint(2 if dtype is mg.bool else 200, shape, device=gpu).to(dtype) for _ in range(count)]
    assert mg.which_kernel(lambda: mg.cat(parts, dim)).kernel.name == "built-in CUDA"
    shifted = mg.cat([parts[0].flatten()[:1], parts[0].flatten()])[1:].view(shape)
    for last in (parts[-1], shifted, parts[0][..., :1].expand(shape)):
        given = [*parts[:-1], last]
        assert np.array_equal(array(mg.cat(given, dim)), np.concatenate([*map(array, given)], dim))


def test_a_new_thread_can_begin_with_a_kernel_on_the_gpu(gpu):
    x = mg.randn(64, 32, device=gpu)
    expected = array(F.gelu(x))  # so the thread compiles nothing, and its result's memory comes from the pool
    with ThreadPoolExecutor() as pool:
        assert np.array_equal(array(pool.submit(F.gelu, x).result()), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16])
@pytest.mark.parametrize("batches", [((2, 3), (2, 3)), ((3, 1), (2,)), ((), (1, 2))])
def test_batched_matmuls_on_the_cpu_make_no_plans(batches, dtype, work):
    for length in (70, 71, 93):
        a, b = ((mg.randn(*batch, length, 64) / 8).to(dtype) for batch in batches)
        work.clear()
        assert mg.which_kernel(mg.matmul, a, b.mT).kernel.name == "built-in C"
        assert_close(a @ b.mT, array(a) @ array(b).swapaxes(-1, -2))
        assert not work["__init__"]


def test_the_tape_does_not_keep_a_linears_result_under_autocast(gpu):
    with mg.autocast("cuda", mg.bfloat16):
        y = mg.nn.Linear(8, 8, device=gpu)(mg.ones(3, 8, device=gpu))
    value, total = weakref.ref(y._cell.value), y.sum()
    del y
    assert value() is None
    assert "autocast_linear" in str(mg.viz.graph(total).backward)
    total.backward()


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16])
@pytest.mark.parametrize("shape", [(16, 16, 2), (257, 1, 136), (90, 400, 7), (2, 20000, 16), (2, 128, 5027)])
def test_sums_of_columns_on_the_gpu(dtype, shape, gpu):
    x = mg.randn(shape, device=gpu).to(dtype)
    assert mg.which_kernel(lambda: x.sum((0, 1), keepdim=True)).kernel.name == "columns"
    assert_close(x.sum((0, 1)), array(x).sum((0, 1)), 10 * TOLERANCE.get(dtype, 1e-10))


# Indices


@NOT_ON_XPU
@pytest.mark.parametrize("shape", [(), (0,), (9,), (3, 0), (4, 5), (2, 3, 4)])
def test_nonzero_finds_what_numpy_does(shape, device):
    x = mg.randint(3, shape).float()
    for each in (x, x.permute(*range(x.ndim)[::-1]) if shape else x):
        assert each.nonzero().tolist() == np.argwhere(array(each)).tolist()
        assert [y.tolist() for y in each.nonzero(as_tuple=True)] == [
            y.tolist() for y in np.atleast_1d(array(each)).nonzero()
        ]


@NOT_ON_XPU
def test_the_results_of_nonzero_are_not_checked_until_they_could_be_bad(device, monkeypatch):
    x = mg.arange(12.0).view(6, 2)
    rows, slot = (x > 6).nonzero(as_tuple=True)
    with watching() as seen, monkeypatch.context() as patch:
        patch.setattr(type(device), "to_numpy", None)
        picked = x[rows, slot], x.index_select(0, rows)
    assert "check_index" not in [call.op for call, _ in seen]
    assert picked[0].tolist() == [7, 8, 9, 10, 11]
    assert mg.arange(18).view(6, 3)[rows, slot].tolist() == [10, 12, 13, 15, 16]
    assert x[rows.flip(0), slot].tolist() == [11, 10, 9, 8, 7] and x.T[slot, rows].tolist() == [7, 8, 9, 10, 11]
    with pytest.raises(IndexError, match="index 5 is out of range"):
        x[:5][rows]
    for bad in (lambda: rows.add_(1), lambda: rows.__setitem__(-1, 6)):
        rows.clamp_(max=5)
        assert len(x[rows]) == 5
        bad()
        with pytest.raises(IndexError, match="index 6 is out of range"):
            x[rows]
    assert x[rows - 7, 0].tolist() == [2 * (row - 1) for row in rows.tolist()]


@NOT_ON_XPU
@pytest.mark.slow
def test_a_compiled_step_may_add_and_put_no_rows(device):
    x, ids, rows = mg.randn(5, 4), mg.zeros(0, dtype=mg.int64), mg.zeros(0, 4)
    step = mg.compile(lambda x, ids, rows: x.index_add(0, ids, rows) + x.index_copy(0, ids, rows))
    assert mg.equal(step(x, ids, rows), 2 * x)


def test_indices_that_numpy_changes_are_checked_again():
    x, ids = mg.arange(3), mg.arange(3)
    assert x[ids].tolist() == [0, 1, 2]
    shared = ids.numpy()
    assert x[ids].tolist() == [0, 1, 2]
    shared[0] = 3
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[ids]


@pytest.mark.parametrize("dim", [0, -1])
def test_adding_a_few_slices_copies_no_large_tensor(dim):
    x, index = mg.zeros(1100, 1100), mg.tensor([7, 3, 7])
    source = mg.randn(3, 1100).movedim(0, dim)
    expected = x.index_add(dim, index, source, alpha=2).index_add(dim, index, source)
    x.index_add_(dim, index, source, alpha=2)
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        assert x.index_add_(dim, index, source) is x
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    with pytest.raises(IndexError, match="out of range"):
        x.index_add_(dim, -index, source)
    assert_close(x, expected)


# mg.compile


@NOT_ON_XPU
@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["nonzero", "mask", "sorted"])
def test_compiled_experts_stop_tracing_and_compiling(spelling, device):
    traced, built = [], []

    def spy(torch, *inputs):
        traced.append(mg.plugins.is_tracing())
        return routed(torch, *inputs)

    compiled = mg.compile(spy)
    for seed in range(40):
        found = results(mg, spelling, seed, lambda function: compiled)
        built.append(compiled.compilations)
    assert sum(traced) <= 6 and built[0] == built[-1] <= 4
    for got, wanted in zip(found, results(mg, spelling, seed), strict=True):
        assert_close(got, wanted, 1e-4)


def test_a_mask_that_keeps_its_count_earns_a_plan():
    step, x = mg.compile(lambda x: x[x > 0].exp().sum()), mg.tensor([1.0, -1.0, 2.0])
    built = [(step(x), step.compilations)[1] for _ in range(10)]
    assert built[0] + 1 == built[-1] and step(x).item() == pytest.approx(np.e + np.e**2)
