"""A thread that only reads the weights never sees one half updated, and never undoes an update."""

import _thread
import copy
import io
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import minigrad as mg
from minigrad.core import Placeholder, Value
from minigrad.jit.plans.states import States
from minigrad.memory import in_place, readers, sharing, static
from minigrad.ops import random
from minigrad.utils import tensorfile

A_WHILE = 0.03  # seconds in which the other thread would finish, if nothing held it back


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def counting(check=False):
    """Weights that are all 3, and a step that adds 1 to them where they lie."""
    w = mg.zeros(4, dtype=mg.int64)

    @mg.compile(check=check)
    def step():
        w.add_(1)

    for _ in range(3):
        step()
    return w, step


def saved(x):
    mg.save(x, file := io.BytesIO())
    file.seek(0)
    return mg.load(file)


def written(x, key):
    table = mg.zeros(8, 4, dtype=x.dtype, device=x.device)
    table[key] = x
    return table[1]


def shared(x):
    return mg.from_numpy(np.zeros(4, np.int64)).copy_(x)


READS = {
    "clone": mg.Tensor.clone,
    "view": lambda x: x.view(2, 2).t().reshape(4) * 1,
    "tolist": lambda x: mg.tensor(x.tolist()),
    "deepcopy": copy.deepcopy,
    "numpy": lambda x: mg.tensor(x.cpu().numpy()),
    "save": saved,
    "row": lambda x: written(x, 1),
    "slice": lambda x: written(x, slice(1, 2)),
    "rows": lambda x: written(x, [1, 2]),
    "shared": shared,
    "index": lambda x: mg.arange(64, device=x.device).view(8, 8)[x, x] // 9,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_waits_for_a_step_that_has_begun(device, read, pool, monkeypatch):
    (w, step), futures = counting(), []
    read(mg.ones_like(w))  # so that nothing is compiled later

    def prepare_and_let_a_thread_read(states, cells, prepare=States.prepare):
        prepare(states, cells)
        futures.append(pool.submit(read, w))
        wait(futures, A_WHILE)

    with monkeypatch.context() as patch:
        patch.setattr(States, "prepare", prepare_and_let_a_thread_read)
        step()
    found = futures[0].result(60)
    step()
    assert (found.tolist(), w.tolist()) == ([4] * 4, [5] * 4)


@pytest.mark.parametrize("check", [False, True], ids=["replay", "re-run"])
@pytest.mark.parametrize("first", ["weight", "row"])
def test_a_step_waits_for_an_op_that_is_reading(device, check, first, pool, monkeypatch):
    (w, step), futures, execute = counting(check), [], static.execute
    row = written(mg.zeros_like(w), 1)  # it lies in a buffer of the other kind

    def execute_after_a_step(call, inputs):
        if call.op.name == "add" and not futures and not any(x.static for x in inputs):
            futures.append(pool.submit(step))
            wait(futures, A_WHILE)
        return execute(call, inputs)

    monkeypatch.setattr(static, "execute", execute_after_a_step)
    total = w + row if first == "weight" else row + w
    futures[0].result(60)
    assert (total.tolist(), w.tolist()) == ([3] * 4, [4] * 4)


PARTS = {
    "view": lambda x: x.view(-1).clone(),
    "column": lambda x: x[:, 1].clone(),
    "rows": lambda x: x[mg.tensor([0, 3])],
}


@pytest.mark.parametrize("read", PARTS.values(), ids=PARTS)
def test_a_part_of_a_shared_tensor_waits_for_a_write_that_has_begun(read, pool):
    w, futures = mg.from_numpy(array := np.zeros((4, 2))), []

    class InHalves(np.ndarray):
        def __setitem__(self, key, new):
            w._cell.backing.array = array  # the reader gets a plain one
            array[:2] = new[:2]
            futures.append(pool.submit(read, w))
            wait(futures, A_WHILE)
            array[2:] = new[2:]

    read(w)  # so that nothing is compiled later
    w._cell.backing.array = w._cell.backing.array.view(InHalves)
    w.copy_(mg.ones(4, 2))
    assert set(futures[0].result(60).flatten().tolist()) == {1}


def test_rows_of_a_shared_tensor_are_picked_again_if_a_write_overlaps(pool, registries):
    w, futures = mg.from_numpy(array := np.zeros((4, 2))), []

    def take_in_halves(ids, table, **attrs):
        first = table[ids[:1]]
        if not futures:
            futures.append(pool.submit(w.add_, 1))
            futures[0].result(60)
        return np.concatenate([first, table[ids[1:]]])

    mg.register_kernel("embedding", "cpu", take_in_halves)
    assert mg.nn.functional.embedding(mg.tensor([0, 3]), w).tolist() == [[1, 1], [1, 1]] and array.all()


def test_training_goes_on_while_the_weights_are_saved(device, pool, monkeypatch):
    (w, step), write = counting(), tensorfile.write
    monkeypatch.setattr(tensorfile, "write", lambda *args: (pool.submit(step).result(60), write(*args)))
    assert (saved(w).tolist(), w.tolist()) == ([3] * 4, [4] * 4)


def test_an_op_of_the_users_may_wait_for_a_step(device, pool, registries):
    w, step = counting()
    op = mg.register_op("waits", infer_meta=lambda x: x, forward=lambda xp, x: (pool.submit(step).result(60), x + 0)[1])
    assert (op(w).tolist(), w.tolist()) == ([3] * 4, [4] * 4)


def test_a_tensor_that_is_filled_by_rows_waits_for_no_plan(pool):
    with readers.plan_lock:
        total = pool.submit(lambda: written(mg.ones(4), (1, slice(None))).sum().item()).result(60)
    assert total == 4


def test_ops_that_run_inside_a_plan_take_no_other_lock(pool):
    """The thread that has such a lock may be waiting for the plan."""

    def inside():
        with readers.plan_lock:
            return written(mg.rand(4) + 1, 1).floor()

    with in_place.taking_turns(), random._lock:
        assert pool.submit(inside).result(60).tolist() == [1] * 4


def test_row_writes_in_a_backward_rule_take_turns(pool):
    class Logged(mg.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: (table[0].fill_(1), gradient)[1])

    table, loss = mg.zeros(8, 4), Logged.apply(mg.ones((), requires_grad=True))
    with in_place.taking_turns():
        assert wait([future := pool.submit(loss.backward)], A_WHILE).not_done
    assert (future.result(60), table.sum().item()) == (None, 4)


def test_a_forked_child_draws_although_another_thread_was_drawing(pool):
    pool.submit(random._lock.acquire).result()
    try:
        if not (child := os.fork()):
            os._exit(not random._lock.acquire(timeout=10))
    finally:
        pool.submit(random._lock.release).result()
    assert os.waitpid(child, 0)[1] == 0


def test_a_thread_counts_until_it_ends_however_it_was_started():
    has_begun, may_end = threading.Event(), threading.Event()
    _thread.start_new_thread(lambda: (mg.ones(1), has_begun.set(), may_end.wait(60)), ())
    assert has_begun.wait(60) and not readers.is_alone()
    may_end.set()
    assert any(readers.is_alone() or time.sleep(0.01) for _ in range(6000))


def once(monkeypatch, owner, name, before=lambda: None, after=lambda: None):
    """Around the next call of that function, do what another thread could do there."""
    original = getattr(owner, name)

    def wrapper(*args):
        monkeypatch.setattr(owner, name, original)
        before()
        result = original(*args)
        after()
        return result

    monkeypatch.setattr(owner, name, wrapper)


def test_a_compiled_evaluation_undoes_no_update(device, monkeypatch):
    w = mg.zeros(4)
    evaluate = mg.compile(lambda: w * 2)
    for _ in range(3):
        evaluate(), w.add_(1)
    once(monkeypatch, type(w.device), "assign", after=lambda: w.add_(1))
    assert (evaluate().tolist(), w.tolist(), evaluate().tolist()) == ([6] * 4, [4] * 4, [8] * 4)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_numpy_undoes_no_update(moment, monkeypatch):
    w = mg.zeros(4)
    once(monkeypatch, sharing, "steady_data", **{moment: lambda: w[:].copy_(w[:] + 1)})
    array = w.numpy()
    assert array.tolist() == w.tolist() == [1] * 4


def test_an_interrupted_numpy_leaves_the_tensor_as_it_was(monkeypatch):
    w = mg.arange(100.0)
    once(monkeypatch, sharing, "steady_data", before=lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        w.numpy()
    assert w._cell.backing is None and w.tolist() == [*range(100)]


@pytest.mark.parametrize("shares_again", [False, True])
def test_a_write_is_kept_although_a_read_ends_the_sharing_just_before_it(shares_again, monkeypatch):
    w, held = mg.zeros(4), []
    held.append(w.numpy())

    def read():
        held.clear(), w.tolist()
        held.append(shares_again and w.numpy())

    once(monkeypatch, sharing.Share, "store", before=read)
    w.add_(1)
    assert w.tolist() == [1] * 4 and (not shares_again or held[0].tolist() == [1] * 4)


def test_a_read_does_not_end_the_sharing_while_a_view_is_written(pool, monkeypatch):
    w, held = mg.zeros(8), []
    held.append(w.numpy())
    once(monkeypatch, sharing.Share, "store", before=lambda: (held.clear(), pool.submit(w.tolist).result(60)))
    w[:2].add_(1)
    assert w.tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


def test_a_read_during_a_write_to_shared_memory_undoes_nothing(monkeypatch):
    w, seen = mg.from_numpy(array := np.zeros(4)), []
    once(monkeypatch, sharing, "steady_data", before=lambda: seen.extend(w.tolist()))
    w.add_(1)
    assert seen == array.tolist() == w.tolist() == [1] * 4


def test_a_write_during_a_read_of_shared_memory_is_kept(monkeypatch):
    w = mg.from_numpy(array := np.zeros(4))
    w.tolist()
    array += 1
    once(monkeypatch, sharing, "Value", before=lambda: w.add_(1))  # the read has copied the memory by then
    assert w.tolist() == array.tolist() == [2] * 4


@pytest.mark.parametrize("read", [lambda x: x * 1, lambda x: x * mg.ones(2, dtype=mg.float64), lambda x: x])
def test_a_read_computes_what_another_threads_trace_has_just_written(read, monkeypatch):
    class Later(Placeholder):
        def fill(self, value):
            value.data = np.ones(2, np.float32)

    w = mg.zeros(2)
    monkeypatch.setattr(mg.Tensor, "_now", lambda self, reads=True: self)  # as if the write came just after it
    w._cell.value = Value(Later(), w.meta)
    assert read(w).tolist() == [1, 1]
