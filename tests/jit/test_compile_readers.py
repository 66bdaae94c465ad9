"""A compiled step overwrites its weights, but another thread never sees one change while it holds or reads it."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import minigrad as mg
from minigrad.memory import in_place, readers, static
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
    claim = static.StaticBuffer.claim

    def claim_and_let_a_thread_read(buffer, cell):
        claim(buffer, cell)
        futures.append(pool.submit(read, w))
        wait(futures, A_WHILE)

    with monkeypatch.context() as patch:
        patch.setattr(static.StaticBuffer, "claim", claim_and_let_a_thread_read)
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


def test_training_goes_on_while_the_weights_are_saved(device, pool, monkeypatch):
    (w, step), write = counting(), tensorfile.write
    monkeypatch.setattr(tensorfile, "write", lambda *args: (pool.submit(step).result(60), write(*args)))
    assert (saved(w).tolist(), w.tolist()) == ([3] * 4, [4] * 4)


@pytest.mark.devices("cpu", "cuda")
def test_an_op_of_the_users_may_wait_for_a_step(device, pool, registries):
    w, step = counting()
    op = mg.register_op("waits", infer_meta=lambda x: x, forward=lambda xp, x: (pool.submit(step).result(60), x + 0)[1])
    assert (op(w).tolist(), w.tolist()) == ([3] * 4, [4] * 4)


def test_a_tensor_that_is_filled_by_rows_waits_for_no_plan(pool):
    with readers.plan_lock:
        total = pool.submit(lambda: written(mg.ones(4), (1, slice(None))).sum().item()).result(60)
    assert total == 4


def test_a_composite_op_writes_without_waiting_for_its_turn(pool, registries):
    """The thread that has the turn may be waiting for the plan in which the op runs."""
    op = mg.register_op("padded", infer_meta=lambda x: x, forward=lambda x: written(x, 1), composite=True)
    with in_place.taking_turns():
        assert pool.submit(op, mg.ones(4)).result(60).tolist() == [1] * 4
