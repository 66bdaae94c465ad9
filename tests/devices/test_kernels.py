"""What holds for all the hand-written kernels: how they plug in, what they allocate, graphs, and huge tensors."""

import threading
import tracemalloc

import formulas
import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, as_list, assert_close
from kernel_choice import kernels_of
from operands import assert_same, by_reference, launched

import minigrad as mg
from minigrad.devices.cache import cache_folder

pytestmark = NOT_ON_XPU

CALLS = {
    "rope": lambda x: mg.rope(x.view(2, -1, 8, 64), pairing="half"),
    "rope with tables": lambda x: mg.rope(x.view(2, -1, 8, 64), sin=x.detach()[:, :32], cos=x.detach()[:, 32:64]),
    "clip": lambda x: x.clip(-1, 1),
    "clip transposed": lambda x: x.T.clip(-1, 1),
    "partial_concat": lambda x: mg.partial_concat([x.detach()] * 19 + [x], 32, 128),
    "topk short": lambda x: x.view(-1, 64).topk(8).values,
    "topk long": lambda x: x.view(2, -1).topk(50).values,
    "topk across": lambda x: x.topk(1, 0).values,
    "topk large k": lambda x: x.view(-1).topk(x.numel() // 2).values,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def forward_and_backward(call, x):
    y = call(x)
    return y.detach(), *mg.autograd.grad(y, x, y.detach())


def temporary_bytes(device, function):
    """The most that `function` holds at once, beyond what it returns."""
    if device == "cpu":
        tracemalloc.start()
        try:
            results = function()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    else:
        pool = device.xp.cuda.MemoryPool()  # a new one: what it took from the driver is its peak
        with device.xp.cuda.using_allocator(pool.malloc):
            results = function()
        peak = pool.total_bytes()
    return peak - sum(y.meta.nbytes for y in as_list(results))


@every_call
def test_no_temporary_the_size_of_the_input(device, call):
    x = mg.randn(512, 512, requires_grad=True)
    forward_and_backward(call, x)  # compiles
    y = call(x)
    saved = 8 * y.numel() if y.grad_fn.op.name == "topk" else 0  # its indices are a result too
    assert temporary_bytes(device, lambda: call(x)) - saved < x.meta.nbytes / 8
    assert temporary_bytes(device, lambda: mg.autograd.grad(y, x, y.detach())) < x.meta.nbytes / 8


def test_no_temporary_for_a_promotion_or_a_table_gradient(device):
    n, q, table = mg.arange(1 << 18), mg.randn(1, 64, 64, 64), mg.randn(64, 64, requires_grad=True)
    y = mg.rope(q, sin=table, cos=table)
    for function in (lambda: n.clip(0.5), lambda: mg.autograd.grad(y, table, q, retain_graph=True)):
        function()
        assert temporary_bytes(device, function) < q.meta.nbytes / 4
    assert temporary_bytes(device, lambda: (q * 2).clip(0.5)) >= q.meta.nbytes  # this measure does see one


@every_call
def test_compiled_second_derivatives(way, call):
    """Against eager mode's by decomposition, which each op's own tests check by finite differences."""

    def curvature(x):
        (slope,) = mg.autograd.grad((call(x) ** 3).sum(), x, create_graph=True)
        return mg.autograd.grad((slope * x.detach()).sum(), x)[0]

    x = mg.randn(4, 512, dtype=mg.float64, requires_grad=True)
    assert_close(way(curvature)(x), by_reference(lambda: curvature(x)))


def test_new_shapes_compile_nothing(device, monkeypatch):
    def run(rows):
        x = mg.tensor(np.random.default_rng(0).normal(size=(rows, 512)), mg.float32, requires_grad=True)
        return [forward_and_backward(call, x) for call in CALLS.values()]

    run(16), run(256)  # a small and a large one, since a few flags depend on size
    assert any(cache_folder().iterdir())
    for module in ("cpu.toolchain", "cuda.nvrtc"):
        monkeypatch.setattr(f"minigrad.devices.{module}.cached_file", lambda *_: pytest.fail("compiled for a shape"))
    for rows in (18, 30, 200):
        assert run(rows)[2][0].shape == (rows, 512)


@every_call
@pytest.mark.parametrize("in_compiled", ["always", "never"], ids=["kernel", "fused"])
def test_replays_between_other_allocations(device, call, in_compiled):
    """On a GPU the step is a CUDA graph. Nothing that it reads may have been freed, and it writes nothing else."""
    with kernels_of(device, in_compiled=in_compiled):
        step, others = mg.compile(lambda x: forward_and_backward(call, x)), []
        for replay in range(4):
            x = mg.randn(160, 512, requires_grad=True)
            if device == "cuda":
                device.xp.get_default_memory_pool().free_all_blocks()
            others = others[::2] + [mg.full((size,), replay - 9) for size in (1, 32, 64, 700, 5000, 160 * 512)]
            expected = [other.numpy() for other in others]
            for found, eager in zip(step(x), forward_and_backward(call, x), strict=True):
                assert_close(found, eager)
            for other, before in zip(others, expected, strict=True):
                assert_same(other, before)
        assert step.compilations == 1
        assert in_compiled == "never" or step.explain(x).host_calls == 0


@pytest.mark.parametrize(
    ("in_compiled", "alone", "beside"),
    [("always", [2, -3], [4, -6]), ("alone", [2, -3], [0, 2]), ("never", [0, 1], [0, 2])],
)
def test_a_users_kernel_comes_first_and_says_when_it_is_compiled_in(device, in_compiled, alone, beside):
    x = mg.tensor([-2.0, 3.0])
    with kernels_of(device, in_compiled="never"):
        mg.register_kernel("clip", device, lambda x, low, high: -x, in_compiled=in_compiled)
        assert x.clip(0, 1).tolist() == [2, -3]
        assert mg.compile(lambda x: x.clip(0, 1))(x).tolist() == alone
        assert mg.compile(lambda x: x.clip(0, 1) * 2)(x).tolist() == beside
        with pytest.raises(ValueError, match="in_compiled must be"):
            mg.register_kernel("clip", device, abs, in_compiled=True)
    assert x.clip(0, 1).tolist() == [0, 1]


def test_a_step_calls_a_kernel_only_where_nothing_would_fuse(device):
    q, w, table = mg.randn(2, 8, 4, 16), mg.randn(64, 64), mg.randn(8, 16)
    for function, is_called in [
        (lambda: mg.rope(q), True),
        (lambda: mg.rope(q.transpose(1, 2)[1:]), True),
        (lambda: mg.rope((q.view(16, 64) @ w).view(q.shape)).view(16, 64) @ w, True),
        (lambda: mg.rope(q, sin=table.sin(), cos=table.cos()), True),
        (lambda: ((y := mg.rope(q)), y * 2)[0], True),  # the neighbour is dead code
        (lambda: mg.rope(q * 2), False),
        (lambda: mg.rope(q).view(-1).sum(), False),
        (lambda: mg.rope(q).transpose(1, 2), False),
        (lambda: mg.rope(mg.rope(q)), False),
        (lambda: mg.rope(q, q.flip(0))[0], False),  # fused, the unused half is not computed
    ]:
        step = mg.compile(function)
        assert ("rope" in launched(step), "= rope(" in step.explain().graph()) == (is_called, is_called)
        assert_close(step(), function())


def test_a_report_counts_what_eager_mode_launches(device):
    def function(x):
        return mg.rope(x.clip(-1, 1) * 2).topk(2)

    x = mg.randn(2, 3, 4, 8)
    report = mg.compile(function).explain(x)
    with mg.profile() as p:
        function(x)
    assert (report.eager_launches, report.eager_bytes_moved) == (p.launches, p.bytes_moved)
    assert launched(lambda: function(x)) == {"clip": 1, "mul": 1, "rope": 1, "topk": 1}


def test_threads_share_kernels(device):
    inputs, results = [mg.randn(40, 20_000) for _ in range(4)], {}

    def work(i):
        results[i] = [inputs[i].topk(3).indices for _ in range(5)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, x in enumerate(inputs):
        assert_same(mg.stack(results[i]), np.stack([formulas.topk(array(x), 3, 1)[1]] * 5))


def test_past_two_billion_elements(gpu):
    """Each op, each way, on 2^31 elements and a few rows. Those last rows differ from all the others."""
    device = mg.device(gpu)
    if device.xp.cuda.Device().mem_info[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    rows, tail = 2**21 + 8, mg.randn(8, 1024, device=gpu).bfloat16() + 2
    x = mg.cat([mg.full((1, 1024), -3.0, dtype=mg.bfloat16, device=gpu).expand(rows - 8, 1024), tail]).requires_grad_()
    tail.requires_grad_()
    for call in (
        lambda x: mg.rope(x.view(-1, 8, 8, 128), pairing="half").view(-1, 1024),
        lambda x: mg.rope(x.view(-1, 8, 8, 128), sin=tail.detach()[:, :64], cos=tail.detach()[:, 64:128]).view(
            -1, 1024
        ),
        lambda x: x.clip(1, 3),
        lambda x: mg.partial_concat([x.detach(), x], 512),
        lambda x: x.view(-1, 64).topk(2).values.view(len(x), -1),
        lambda x: x.topk(2).values,
    ):
        for run in (forward_and_backward, mg.compile(forward_and_backward)):
            for found, expected in zip(run(call, x), forward_and_backward(call, tail), strict=True):
                assert_close(found[-8:], expected)
        del run, found
        device.xp.get_default_memory_pool().free_all_blocks()
    for k in (3, 2000):  # one row of all the elements
        values, indices = x.view(-1).topk(k)
        assert_same(indices, tail.view(-1).topk(k).indices.numpy() + 2**31)
        (dx,) = mg.autograd.grad(values, x, values.detach())
        assert_same(dx[-8:], forward_and_backward(lambda x, k=k: x.view(-1).topk(k).values, tail)[1])
        assert dx[:-8:1001].abs().max().item() == 0
    del x, dx, values
    device.xp.get_default_memory_pool().free_all_blocks()
