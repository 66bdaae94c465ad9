"""The XPU as a machine: what it counts, what it refuses, and what its sizes change. The op suites run on it too."""

import gc
import sys
import threading
import warnings

import formulas
import numpy as np
import pytest
from helpers import ON_XPU, array, as_list, assert_close, leaf
from micro_training import cpu_losses, measured, micro
from op_records import RECORDS
from op_samples import check, expected_of, samples
from operands import assert_same, launched

import minigrad as mg
from minigrad.devices.xpu import spec
from minigrad.devices.xpu.kernels import elementwise
from minigrad.devices.xpu.launch import copy as copy_call
from minigrad.devices.xpu.machine import machine
from minigrad.devices.xpu.memory import Heap
from minigrad.devices.xpu.status import Fault
from minigrad.plugins import fallback

pytestmark = [pytest.mark.devices("kl3"), pytest.mark.usefixtures("device")]
Status = mg.xpu.Status


def counts(p):
    return p.launches, dict(p.bytes_by_level), p.spills, p.fallbacks, p.modelled_seconds


# Training, fusion and the op list


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "mode"),
    [("kl2", "compiled"), ("kl3", "compiled"), ("kl3", "eager"), pytest.param("kl2", "eager", marks=pytest.mark.slow)],
    indirect=["mode"],
)
def test_micro_trains_in_strict_mode_like_the_cpu(device, generation, mode):
    with mg.xpu.configure(generation=generation), mg.strict(), mg.profile() as whole:
        losses, _ = micro(device, mode, 10)
    np.testing.assert_allclose(losses, cpu_losses(), rtol=0, atol=1e-4)
    assert (whole.fallbacks, losses[-1] < losses[0] - 0.5) == (0, True)


def test_a_compiled_step_launches_and_moves_less_and_the_same_each_time(device):
    eager, compiled, again = (micro(device, mode, 2)[1] for mode in (lambda step: step, mg.compile, mg.compile))
    assert compiled.launches < eager.launches / 5 and compiled.bytes_moved < eager.bytes_moved * 0.6
    assert counts(compiled) == counts(again)
    assert "copy" not in compiled.kernels and "host" not in compiled.bytes_by_level


@ON_XPU
def test_a_fused_chain_of_ten_ops_moves_a_tenth(device):
    def chain(x):
        return (((x * 2 + 1).tanh() - 0.5).abs().sqrt().exp() / 3).sin().neg()

    x = mg.randn(300, 1001)
    (expected, eager), (y, fused) = measured(chain, x), measured(mg.compile(chain), x)
    assert_same(y, expected)
    assert (eager.launches, eager.bytes_moved) == (10, 20 * x.meta.nbytes)
    assert (fused.launches, fused.bytes_by_level) == (1, {"global": 2 * x.meta.nbytes, "local": 2 * x.meta.nbytes})
    assert fused.modelled_seconds == pytest.approx(5e-6 + 2 * x.meta.nbytes / 512e9)


NATIVE = {  # as the op list gives them, for kl2 and what kl3 adds
    "clip": ({mg.float32, mg.float16, mg.int32, mg.int64}, {mg.bfloat16}),
    "clip_grad": ({mg.float32, mg.int32, mg.int64}, {mg.float16, mg.bfloat16}),
    "rope": ({mg.float32, mg.float16, mg.bfloat16}, set()),
    "rope_grad": ({mg.float32, mg.float16, mg.bfloat16}, set()),
}


@ON_XPU
@pytest.mark.parametrize("name", NATIVE)
def test_a_listed_op_in_another_dtype_falls_back_whole(device, mode, name):
    on_kl2, added = NATIVE[name]
    native = on_kl2 | (added if mg.xpu.settings()["generation"] == "kl3" else set())
    for case, inputs, dtype, note in samples(name, RECORDS[name].dtypes):
        if case is RECORDS[name].cases[0]:
            results, p = measured(mode(case.call), *inputs)
            check(name, results, expected_of(case, inputs), note)
            assert p.fallbacks == (dtype not in native) == (p.bytes_by_level["host"] >= inputs[0].meta.nbytes * 2), note
            assert dtype in native or (p.kernels[name].fallbacks, set(p.kernels) - {"copy"}) == (1, {name}), note


@ON_XPU
def test_everything_but_float64_and_complex_arithmetic_is_native(device):
    moving = {"reshape", "permute", "expand", "flip", "slice", "cat", "take_rows", "partial_concat", "topk_grad"}
    for name, record in RECORDS.items():
        dtypes = [dtype for dtype in record.dtypes if name in moving or dtype in spec.ARITHMETIC]
        for case, inputs, _, note in samples(
            name, dtypes if name not in (*NATIVE, "cast") and "complex" not in name else []
        ):
            assert measured(case.call, *inputs)[1].fallbacks == 0, (name, note)
    x = mg.tensor([-1.7, 0.0, 2.5])
    with mg.strict():
        for source in spec.ARITHMETIC:
            for target in spec.ARITHMETIC:
                assert_same(x.abs().to(source).to(target), x.cpu().abs().to(source).to(target))
    wide = mg.tensor([1.0], mg.float64)
    assert [measured(f)[1].fallbacks for f in (lambda: wide + 1, x.double, wide.float, wide.clone)] == [1, 1, 1, 0]


def test_a_fallback_warns_once_and_is_an_error_in_strict_mode(mode, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    x, total = mg.tensor([1.0, 2.0], mg.float64), mg.zeros(())

    @mode
    def function(x):
        y = x.exp()
        total.add_(1)
        return y

    with pytest.raises(mg.FallbackError, match=r"test_xpu.py:\d+: exp: the xpu device .* not float64"), mg.strict():
        function(x)
    assert total.item() == 0
    with warnings.catch_warnings(record=True) as caught, mg.profile() as p, mg.strict(), mg.strict(False):
        warnings.simplefilter("always")
        results = [function(x) for _ in range(3)]
    assert ([w.filename for w in caught], p.fallbacks, total.item()) == ([__file__], 3, 3)
    assert_close(results[2], np.exp([1, 2]))
    assert "exp (3 fallbacks)" in str(p)


def test_rope_gathers_then_rotates_q_and_k_then_v():
    q, table = mg.randn(2, 5, 3, 8), mg.randn(7, 8)
    for function, name in ((mg.rope, "rope"), (mg.ops.rope_grad, "rope_grad")):
        found = [launched(lambda n=n, f=function: f(*[q] * n, sin=table, cos=table)) for n in (1, 2, 3)]
        assert found == [{name: 2}, {name: 2}, {name: 3}]
    p = measured(lambda: mg.rope(q, sin=table, cos=table))[1]
    rows = 2 * 5 * 8 * 4  # of both tables; read from them, written to L3, and read there by the one core
    assert (p.bytes_by_level["global"], p.bytes_by_level["l3"]) == (rows + 2 * q.meta.nbytes, 2 * rows)


# Memory


def uses_scratch():
    mg.manual_seed(0)
    q, a, long = mg.randn(2, 64, 2, 16), mg.randn(100, 100), mg.randn(3, 9000)
    return lambda: [mg.rope(q), a @ a, long.sum(1), long.topk(5).values]


def test_l3_changes_cost_and_never_values(mode):
    runs = []
    for size in (0, 10_000, 64 << 20):
        with mg.xpu.configure(l3_bytes=size):
            results, p = measured(mode(uses_scratch()))
        runs.append(([y.numpy().tobytes() for y in results], p))
        assert p.peak_memory["l3"] <= size
    (values, none), (same, some), (also_same, plenty) = runs
    assert values == same == also_same
    assert none.spills > some.spills > plenty.spills == 0 == none.bytes_by_level["l3"]
    assert none.modelled_seconds > some.modelled_seconds > plenty.modelled_seconds
    assert none.bytes_moved == plenty.bytes_moved == plenty.bytes_by_level["global"] + plenty.bytes_by_level["l3"]


def test_scopes_nest_and_a_request_spills_whole():
    with mg.xpu.configure(l3_bytes=4096), mg.profile() as p, machine().scope("test") as outer:
        before, first = mg.xpu.memory_allocated(), outer((512,), mg.float32)
        with machine().scope("test") as inner:
            large, small = inner((513,), mg.float32), inner((512,), mg.float32)
            assert [" l3 " in repr(x) for x in (first, large, small)] == [True, False, True]
            assert mg.xpu.memory_allocated() >= before + 513 * 4
            with pytest.raises(RuntimeError, match="innermost"):
                outer((1,), mg.float32)
        assert mg.xpu.memory_allocated() == before
        assert "l3 address 0x800" in repr(outer((512,), mg.float32))
        assert copy_call(small, first).status is Status.INVALID_PARAMETER  # its scope has ended
    assert (p.spills, p.peak_memory["l3"]) == (1, 4096)


def test_the_host_cannot_read_a_buffer_and_its_copies_are_counted():
    data = np.arange(6, dtype=np.float32)
    x, there = measured(mg.tensor(data, device="cpu").to, "xpu")
    back, here = measured(x[::2].numpy)
    assert (there.launches, there.bytes_by_level, here.bytes_by_level) == (0, {"host": 24}, {"host": 12})
    assert back.tolist() == [0, 2, 4]
    for read in (np.asarray, memoryview, float, np.exp):
        with pytest.raises(TypeError):
            read(x._cell.value.data)


def test_data_goes_through_local_memory():
    x = mg.tensor(np.float32([3, 1, 4, 1, 5]))
    machine()._local.cells[:] = 0
    y = x.clone()
    assert machine()._local.cells[:20].view(np.float32).tolist() == y.tolist() == [3, 1, 4, 1, 5]


def test_traffic_is_counted_and_not_a_formula():
    """With less local memory, a product reads its operands more often, and a long row is loaded for each pass."""
    a, x = mg.randn(64, 64), mg.randn(4, 500)
    softmax, found = mg.compile(lambda x: x.softmax(1)), []
    for size in (1 << 16, 1024):
        with mg.xpu.configure(local_bytes=size):
            (product, p), (rows, q) = measured(mg.matmul, a, a), measured(softmax, x)
        assert_close(product, array(a) @ array(a))
        assert_close(rows, formulas.softmax(array(x)))
        assert 0 < p.peak_memory["local"] <= size
        found.append((p.bytes_moved / a.meta.nbytes, q.bytes_moved / x.meta.nbytes))
    assert found == [(3, 2), (1 + 2 * (2 + 6), 4)]  # tiles of 11: each operand is copied to L3, and read 6 times there


def test_generations_differ_in_cores(registries):
    seen = []

    def program(cores, x, out):
        seen.append([tile.cores for tile in cores.tiles(x.shape, 1)])

    mg.register_kernel("exp", "xpu", mg.xpu.CoreProgram(program))
    for generation in ("kl2", "kl3"):
        with mg.xpu.configure(generation=generation):
            mg.ones(1000).exp()
    assert seen == [[512, 488], [768, 232]]


@pytest.mark.parametrize("name", RECORDS)
def test_every_op_with_a_tiny_local_memory(name):
    """Even these small inputs then need several tiles, ragged edges, steps and scratch."""
    drawn = list(samples(name, [next((d for d in RECORDS[name].dtypes if d in spec.ARITHMETIC), mg.complex64)]))
    with mg.xpu.configure(local_bytes=64):
        for case, inputs, _, note in drawn:
            check(name, case.call(*inputs), expected_of(case, inputs), note)


@pytest.mark.parametrize("shape", [(1, 3, 5000), (5000, 3, 1), (40, 1, 2100), (2, 3000, 2), (70, 70, 70)])
def test_products_of_awkward_shapes(shape):
    m, k, n = shape
    for dtype in (mg.float32, mg.bfloat16):
        a, b = (mg.randn(m, k) / k**0.5).to(dtype), mg.randn(k, n).to(dtype)
        assert_close(a @ b, array(a) @ array(b))


def test_out_of_memory_is_clear_and_the_device_goes_on(mode):
    gc.collect()
    w = leaf(np.ones((64, 64), np.float32))
    step = mode(lambda x: w.data.add_((x @ w).mean().detach()))
    with mg.xpu.configure(global_bytes=mg.xpu.memory_allocated() + 300_000, l3_bytes=0):
        x, before = mg.ones(600, 64), mg.xpu.memory_allocated()
        for too_much in (lambda: mg.ones(10**6), lambda: x.cpu().expand(9, 600, 64).to("xpu"), lambda: step(x)):
            with pytest.raises(MemoryError, match=r"status 3 .* out of global memory: .* raise global_bytes") as caught:
                too_much()
            assert caught.value.status is Status.NO_WORKSPACE
        del caught
        assert w.max().item() == 1 and mg.xpu.memory_allocated() <= before + w.meta.nbytes
        step(x[:10] / 64)
        assert w.max().item() == 2


def test_freed_memory_is_used_again_at_once():
    gc.collect()
    before = mg.xpu.memory_allocated()
    with mg.profile() as p:
        x = mg.ones(1 << 16)
        for _ in range(20):
            x = x + 1
    assert p.peak_memory["global"] == before + 2 * x.meta.nbytes
    del x
    assert mg.xpu.memory_allocated() == before


def test_the_allocator_never_overlaps_and_joins_its_gaps():
    random, heap, live = np.random.default_rng(0), Heap(1 << 16), []
    for _ in range(3000):
        if live and (random.random() < 0.45 or heap.used > 40_000):
            del live[random.integers(len(live))]
        else:
            live.append(heap.allocate(int(random.integers(1, 1500))))
        edges = [edge for x in sorted(live, key=lambda x: x.address) for edge in (x.address, x.address + x.nbytes)]
        assert edges == sorted(edges) and max(edges, default=0) <= heap.size
        assert heap.used == sum(x.nbytes for x in live)
    with pytest.raises(Fault):
        heap.allocate(heap.size)
    live.clear()
    assert heap.allocate(heap.size).address == 0


def test_configuring_keeps_tensors_and_compiled_steps():
    gap, w = mg.ones(1 << 22), mg.arange(5.0)
    step = mg.compile(lambda: w.add_(1).sum())
    assert step().item() == 15
    del gap
    gc.collect()
    with mg.xpu.configure(generation="kl2", global_bytes=mg.xpu.memory_allocated() + 4096, local_bytes=64):
        assert (step().item(), mg.xpu.settings()["local_bytes"]) == (20, 64)
    assert (step().item(), w.tolist(), step.compilations) == (25, [3, 4, 5, 6, 7], 2)


def test_configure_as_a_decorator():
    @mg.xpu.configure(generation="kl2")
    def generation():
        return mg.xpu.settings()["generation"]

    assert [mg.xpu.settings()["generation"], generation(), mg.xpu.settings()["generation"]] == ["kl3", "kl2", "kl3"]


def test_a_nan_constant_in_a_fused_kernel():
    results = mg.compile(lambda x: (np.nan**x, mg.full((3,), np.nan).erf().floor()))(mg.ones(3))
    assert_same(mg.stack(results), np.full((2, 3), np.nan))


def test_bad_settings_change_nothing():
    x, before = mg.ones(1000), mg.xpu.settings()
    for exception, words, settings in [
        (ValueError, "'kl2' or 'kl3'", {"generation": "kl1"}),
        (ValueError, "l3_bytes must be at least 0", {"l3_bytes": -1}),
        (TypeError, "whole number of bytes", {"local_bytes": "8k"}),
        (TypeError, "whole number of bytes", {"global_bytes": 1e9}),
        (ValueError, "are in use", {"global_bytes": 1000, "l3_bytes": 0}),
        (MemoryError, "the host cannot reserve", {"l3_bytes": 1 << 62}),
    ]:
        with pytest.raises(exception, match=words):
            mg.xpu.configure(**settings)
    with pytest.raises(mg.CompileError, match=r"cannot call mg\.xpu\.configure"):
        mg.compile(lambda: mg.xpu.configure(l3_bytes=0)).explain()
    assert (mg.xpu.settings(), x.sum().item()) == (before, 1000)


def test_too_little_local_memory_is_an_error_before_any_state_changes():
    w, x = mg.zeros(3), mg.ones(3)
    with mg.xpu.configure(local_bytes=8):
        for function in (lambda: x + w, mg.compile(lambda: (w.add_(1), (x * w).sum()))):
            with pytest.raises(mg.xpu.Error, match=r"status 2 \(runtime error\): local memory overflows"):
                function()
    assert w.tolist() == [0, 0, 0]


def test_settings_from_the_environment(monkeypatch):
    monkeypatch.setenv("MINIGRAD_XPU_GENERATION", "kl2")
    monkeypatch.setenv("MINIGRAD_XPU_L3_BYTES", "64MB")
    monkeypatch.setattr(sys.modules[machine.__module__], "_machine", [])  # as in a new process
    with pytest.raises(RuntimeError, match="not available: MINIGRAD_XPU_L3_BYTES: l3_bytes must be a whole"):
        mg.device("xpu")
    monkeypatch.setenv("MINIGRAD_XPU_L3_BYTES", "0")
    assert "kl2: 512 cores; 2 GiB global, no L3" in mg.device("xpu").describe()


# The library, and core programs


def test_library_calls_return_a_status():
    floats, doubles, longer = (machine().empty((n,), dtype) for n, dtype in [(4, "f4"), (4, "f8"), (9000, "f4")])
    assert elementwise.clip(floats, 0.0, 1.0, floats).status == 0
    assert copy_call(floats, longer).status == 1
    with mg.xpu.configure(local_bytes=4):
        assert elementwise.clip(floats, 0.0, 1.0, floats).status == 2
    gc.collect()
    with mg.xpu.configure(global_bytes=mg.xpu.memory_allocated(), l3_bytes=0):
        assert elementwise.reductions["sum"](longer, floats[:1], dims=(0,)).status == 3
    assert elementwise.clip(doubles, 0.0, 1.0, doubles).status == 4


def test_a_status_that_nobody_checks_leaves_no_words_for_the_next_error(registries):
    floats, longer = (machine().empty((n,), "f4") for n in (4, 9000))
    mg.register_kernel("exp", "xpu", mg.xpu.CoreProgram(lambda cores, x, y: Status.NOT_IMPLEMENTED))
    x = mg.ones(3)
    assert copy_call(floats, longer).status is Status.INVALID_PARAMETER
    with pytest.raises(mg.xpu.Error, match=r"\(not implemented\)$"):
        x.exp()


def whole(cores, x):
    return next(iter(cores.tiles(x.shape, x.size)))


BAD_PROGRAMS = [
    (2, "local memory overflows: a tile of float32.3000. needs 12,000", lambda cores, x, y: whole(cores, x).load(x)),
    (2, "outside axis 0", lambda cores, x, y: [t.gather(x, [t.index(0) + 1]) for t in cores.tiles(x.shape, 8)]),
    (2, "outside axis 0", lambda cores, x, y: [t.scatter(y, [t.index(0) - 1], 0) for t in cores.tiles(x.shape, 8)]),
    (1, "does not fit", lambda cores, x, y: [t.load(x[1:]) for t in cores.tiles(x.shape, 8)]),
    (1, "write one place", lambda cores, x, y: [t.store(y[:1], 0) for t in cores.tiles(x.shape, 8)]),
    (1, "expected an XPU buffer", lambda cores, x, y: whole(cores, x).load(np.ones(3))),
    (1, "do not divide", lambda cores, x, y: cores.tiles(x.shape, 0)),
    (4, "no float64", lambda cores, x, y: [t.store(y, t.load(x) * t.index(0)) for t in cores.tiles(x.shape, 8)]),
    (2, "cannot launch another", lambda cores, x, y: mg.ones(2, device="xpu")),
    (2, "returns nothing or a status", lambda cores, x, y: "done"),
    (4, r"\(not implemented\)$", lambda cores, x, y: Status.NOT_IMPLEMENTED),
]


@pytest.mark.parametrize(("status", "words", "program"), BAD_PROGRAMS)
def test_a_bad_core_program_is_an_error_that_names_the_call(registries, mode, status, words, program):
    x = mg.ones(3000)
    kernel = mg.register_kernel("exp", "xpu", mg.xpu.CoreProgram(program))
    with pytest.raises(mg.xpu.Error, match=f"xpu: .* returned status {status} .*{words}") as caught:
        mode(mg.exp)(x)
    assert (caught.value.status, caught.value.call) == (status, "full" if "another" in words else "<lambda>")
    kernel.remove()
    assert_close(mode(mg.exp)(x), np.full(3000, np.e))


def test_a_core_program_with_steps_local_sums_and_scratch(registries, mode):
    def centred(cores, x, out):
        with cores.scope() as scratch:
            means = scratch((x.shape[0], 1), mg.float32)
            for tile in cores.tiles(x.shape, (1, x.shape[1])):
                total = tile.local((1, 1), mg.float32)
                for step in tile.steps(cores.room(x)):
                    total += step.load(x).sum(2, keepdims=True)
                tile.store(means, total / x.shape[1])
            for tile in cores.tiles(x.shape, cores.room(x, means, out)):
                tile.store(out, tile.load(x) - tile.load(means))

    centre = mg.register_op("centre", infer_meta=lambda x: x, forward=lambda x: x - x.mean(1, keepdims=True))
    mg.register_kernel(centre, "xpu", mg.xpu.CoreProgram(centred))
    x = mg.randn(3, 5000)
    with mg.strict():
        y, p = measured(mode(centre), x)
        assert_close(mode(centre)(mg.full((3, 1), 2.0).expand(3, 7)), np.zeros((3, 7)))
    assert_close(y, array(x) - array(x).mean(1, keepdims=True))
    assert (p.launches, p.bytes_by_level["global"], p.bytes_by_level["l3"] > 0) == (1, 3 * x.meta.nbytes, True)


def test_threads_take_turns_and_count_their_own_work():
    inputs, found = [mg.full((50, 300), float(i)) for i in range(4)], {}

    def work(i):
        with mg.profile() as p:
            results = [(inputs[i] * 2).sum() for _ in range(30)]
        found[i] = {y.item() for y in results}, p.launches

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {i: ({30_000 * i}, 60) for i in range(4)}


def test_the_profile_and_the_listing_say_what_happened():
    step, x = mg.compile(lambda x: x.softmax(1) @ x), mg.randn(100, 100)
    text = str(measured(step, x)[1])
    assert " ".join(text.split()).startswith("ms launches bytes global l3 local spills modelled µs kernel")
    assert "fused softmax" in text and "peak bytes in use: global" in text
    for report in (step.explain(x), step.explain(x.cpu()).on("xpu")):
        assert "for each tile [10, 100] of [100, 100]" in report.source()
        assert (report.launches, report.host_calls) == (2, 0)


def test_results_and_arguments_of_a_step_are_not_overwritten_later():
    """A step reads its arguments where they lie, even when that is in the state that it updates."""
    w = mg.arange(4.0)
    step = mg.compile(lambda x: (w.add_(1).sum(), x * 2, x.sum() + w.sum()))
    kept = [as_list(step(w.flip(0).flip(0))) for _ in range(3)]
    assert [[y.tolist() for y in results] for results in kept] == [
        [10 + 4 * i, [2 * (j + i) for j in range(4)], 16 + 8 * i] for i in range(3)
    ]
