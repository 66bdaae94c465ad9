"""A write to a small part of a tensor copies no more than that part, and nobody can tell."""

import copy
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from helpers import required

import minigrad as mg
from minigrad.core import aliasing

ROWS, WIDTH = 2048, 128
ON_ARRAYS = pytest.mark.devices("cpu", "cuda")
LOOPS = [
    "x[i] = row",
    "x[i, 3] = i",
    "x[-1 - i] = x[-2 - i]",
    "x.T[3, i] = row[i]",
    "x[:, i] = 1.5",
    "x[i : i + 8 : 2] = row",
    "x[i] += row",
    "x[i].mul_(2)",
    "x.data[i] = row",
    "x[i + 1] = x[i]",
    "kept = x[i]; x[i + 1] = kept + row",
    "flat[i] = 3",
    "x.T[i] = 2",
    "x[lib.tensor(i)] = row",
    "x[lib.tensor([i, -1 - i])] = row",
    "x[[i, i + 1], [0, 5]] = lib.tensor([1.0, 2.0])",
    "x[:, [i, 100]] = 4",
    "x[i] = w * i",
]


def scope(lib):
    x = lib.arange(ROWS * WIDTH * 1.0).reshape(ROWS, WIDTH).clone()
    return {"lib": lib, "x": x, "flat": x.view(-1), "row": lib.ones(WIDTH), "w": lib.ones(WIDTH, requires_grad=True)}


@pytest.mark.parametrize("line", LOOPS)
def test_a_loop_of_writes_does_not_copy_the_tensor(line):
    names, code = scope(mg), compile(line, "<loop>", "exec")
    exec(code, names | {"i": 0})
    tracemalloc.start()
    try:
        for names["i"] in range(1, 5):
            exec(code, names)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < names["x"].nbytes / 4


@ON_ARRAYS
@pytest.mark.parametrize("line", LOOPS)
def test_a_loop_of_writes_gives_pytorchs_numbers(line, device):
    found = []
    for lib in (mg, required("torch")):
        names = scope(lib)
        for names["i"] in range(5):
            exec(line, names)
        x, w = names["x"], names["w"]
        if x.requires_grad:
            (x * x).sum().backward()
        found.append([y.detach().cpu().numpy() for y in (x, names["flat"], w if w.grad is None else w.grad)])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@ON_ARRAYS
def test_whatever_holds_an_old_value_keeps_it(device):
    x, w = mg.zeros(4, 2), mg.ones(4, 2, requires_grad=True)
    x[0] = 1
    other, row, losses = mg.empty(4, 2).copy_(x), x[1], []
    for i in range(1, 4):
        losses.append((w * x).sum() + (w[0] * row).sum())  # the tape saves x, and a view of it
        x[i] = i + 1
    other[3] = 9
    sum(losses).backward()
    assert w.grad[:, 0].tolist() == [3 + 4, 4, 3, 0]
    assert (x[:, 0].tolist(), other[:, 0].tolist(), row.tolist()) == ([1, 2, 3, 4], [1, 0, 0, 9], [2, 2])


@ON_ARRAYS
def test_overlapping_parts_of_one_tensor(device):
    x = mg.arange(8).clone()
    x[0] = 0
    x[1:4] = x[0:3]
    x[x[2:4]] = x[6:8]  # the indices lie in it too
    assert x.tolist() == [0, 6, 7, 2, 4, 5, 6, 7]


@ON_ARRAYS
def test_a_compiled_step_sees_the_writes_between_its_calls(device):
    state, seen = mg.zeros(4), []
    step = mg.compile(lambda: state.add_(1) * 1)
    peek = mg.compile(lambda: state * 1)
    for i in range(4):
        state[i], state[0] = 10, -1
        seen += [peek(), step()]
    assert [x.tolist() for x in seen[-2:]] == [[-1, 12, 11, 10], [0, 13, 12, 11]] and seen[0].tolist() == [-1, 0, 0, 0]


def test_a_kernel_of_the_users_may_keep_its_argument(registries):
    kept = []
    mg.register_kernel("neg", "cpu", lambda x: kept.append(x) or -x)
    x = mg.zeros(4)
    x[0] = 1
    x.neg()
    x[1] = 2
    assert kept[0].tolist() == [1, 0, 0, 0]


def test_threads_write_their_own_rows():
    x = mg.zeros(400, 64)

    def fill(first):
        for i in range(first, 400, 4):
            x[i] = i

    threads = [threading.Thread(target=fill, args=(first,)) for first in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert x[:, 5].tolist() == [*range(400)]


def test_a_refused_write_changes_nothing():
    x, w = mg.zeros(2048, 4), mg.zeros(2048, 4, requires_grad=True)
    x[0] = 1
    for error, line in [
        (IndexError, "x[[1, 9999]] = 2"),
        (ValueError, "x[1] = mg.ones(3)"),
        (RuntimeError, "w[1] = 2"),
    ]:
        with pytest.raises(error):
            exec(line, {"mg": mg, "x": x, "w": w})
    assert (x.sum().item(), w.sum().item()) == (4, 0)


def test_a_reader_in_the_middle_of_an_op_keeps_its_data():
    """The array stands for what an op in another thread holds while it runs."""
    x = mg.zeros(8, 4)
    for part in (lambda: x, lambda: x[1], lambda: x.view(-1)):
        x[0] = 0
        x[1] = 0
        reading = aliasing.snapshot(view := part(), taped=False)._cell.value.data
        x[1] = 1
        assert not reading.any() and view.sum().item() == 4


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda w: mg.empty_like(w).copy_(w)])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_copy_does_not_lie_where_a_compiled_step_writes(copied, is_early):
    """Or a thread that saves the copy could store the weights of a later step."""
    w = mg.zeros(64)
    step = mg.compile(lambda: w.add_(1).sum())
    for _ in range(0 if is_early else 3):
        step()
    reading = copied(w)._cell.value.data
    before = reading.copy()
    step(), step()
    np.testing.assert_array_equal(reading, before)


@pytest.mark.slow
def test_threads_keep_copies_of_their_own_rows():
    x, wrong, interval = mg.zeros(4, 8), [], sys.getswitchinterval()

    def work(i):
        row = x[i]
        for count in range(3000):
            old = mg.empty(8).copy_(row)
            loss = (w := mg.ones(8, requires_grad=True)) @ row
            row.add_(1)
            if {old[0].item(), mg.autograd.grad(loss, w)[0][0].item()} != {count}:
                wrong.append((i, count))

    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert not wrong and x.tolist() == [[3000] * 8] * 4
