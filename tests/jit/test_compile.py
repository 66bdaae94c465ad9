"""mg.compile gives the eager answer: tensors as state, modes, aliasing and errors."""

import contextlib
import dataclasses
import functools
import itertools
import math
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, leaf

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F


def descending(w, optimizer):
    @mg.compile
    def step():
        w.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def test_learning_rate_is_read_at_each_call(device):
    w = leaf([1.0])
    optimizer = mg.optim.SGD([w], lr=1.0)
    step, seen = descending(w, optimizer), []
    for lr in (0.5, 0.25, 0):
        optimizer.param_groups[0]["lr"] = lr
        step()
        seen.append(w.item())
    assert (seen, step.compilations) == ([0.5, 0.25, 0.25], 1)


def test_other_optimizer_settings_are_guarded(device):
    w = leaf([1.0])
    optimizer = mg.optim.SGD([w], lr=0.5)
    step = descending(w, optimizer)
    step()
    optimizer.param_groups[0]["weight_decay"] = 2.0
    step()
    assert w.item() == -0.5


def test_adam_counts_its_steps(device):
    w = leaf([0.0])
    step = descending(w, mg.optim.Adam([w], lr=0.1))
    assert [step() or w.item() for _ in range(4)] == pytest.approx([-0.1, -0.2, -0.3, -0.4], abs=1e-6)
    assert step.compilations == 1


def test_dropout_draws_anew_and_backward_matches(device):
    def run(x):
        y = F.dropout(F.dropout(x, 0.25), 0.25)
        return y.detach(), mg.autograd.grad(y, x, mg.full((64,), -3.0))[0]

    x, compiled = mg.ones(64, requires_grad=True), mg.compile(run)
    draws = [compiled(x) for _ in range(5)]
    assert len({tuple(y.tolist()) for y, _ in draws}) == 5
    mg.manual_seed(0)
    for y, dx in draws:
        assert_close(dx, y * -3)
        assert y.tolist() == run(x)[0].tolist()


def test_results_outlive_later_calls(device):
    double = mg.compile(lambda x: 2 * x)
    kept = [double(mg.tensor(float(x))) for x in (1, 2, 3, 4)]
    assert [y.item() for y in kept] == [2, 4, 6, 8]


def test_clones_keep_and_views_follow(device):
    w = leaf([[1.0, 2.0]])
    step = descending(w, mg.optim.SGD([w], lr=1.0))
    for first in (1, 0, -1):  # before the weight has a fixed address, and after
        old, row, copied, flipped = w.detach().clone(), w[0], mg.zeros(1, 2).copy_(w.detach()), w.flip(1)
        step()
        assert old.tolist() == copied.tolist() == flipped.flip(1).tolist() == [[first, first + 1]]
        assert row.tolist() == [first - 1, first]


def test_load_state_dict_between_steps(device):
    model = nn.Linear(1, 1, bias=False)
    step = descending(model.weight, mg.optim.SGD(model.parameters(), lr=1.0))
    step()
    loaded = {"weight": mg.tensor([[10.0]])}
    model.load_state_dict(loaded)
    step()
    assert (model.weight.item(), loaded["weight"].item()) == (9, 10)
    model.weight.data = mg.tensor([[20.0]])
    step()
    assert (model.weight.item(), step.compilations) == (19, 1)


def test_optimizer_state_loads_between_steps(device):
    w = leaf([0.0])
    optimizer = mg.optim.SGD([w], lr=1.0, momentum=0.5)
    step = descending(w, optimizer)
    step()
    saved = optimizer.state_dict()
    saved["state"][0]["momentum_buffer"] = mg.tensor([10.0])
    optimizer.load_state_dict(saved)
    step()
    assert w.item() == -7


def test_shapes_and_dtypes_are_in_the_key(device):
    mean, double = mg.compile(lambda x: x.sum() / len(x)), mg.compile(lambda x: x + x)
    assert [mean(mg.ones(n)).item() for n in (2, 6)] == [1, 1]
    for dtype in (mg.float32, mg.int32):
        y = double(mg.ones(2, dtype=dtype))
        assert (y.dtype, y.tolist()) == (dtype, [2, 2])
    square = mg.arange(4).view(2, 2)
    assert [double(x).tolist() for x in (square, square.T)] == [[[0, 2], [4, 6]], [[0, 4], [2, 6]]]


def test_eval_turns_dropout_off(device):
    model = nn.Sequential(nn.Dropout(0.5))
    compiled, x = mg.compile(model), mg.ones(100)
    for _ in range(2):
        assert set(compiled.train()(x).tolist()) == {0, 2}
        model.eval()
        assert compiled(x).tolist() == x.tolist()
    assert compiled.compilations == 1  # in eval mode there is no op


def test_mode_set_inside_is_set_at_each_call():
    model = nn.Dropout(0.5)
    evaluate = mg.compile(lambda x: model.eval()(x) * 1)
    for _ in range(3):
        model.train()
        assert (evaluate(mg.ones(8)).sum().item(), model.training) == (8, False)
    assert evaluate.compilations == 1


def test_module_changes_grad_mode_and_autocast_are_guarded(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Identity())
    compiled, x = mg.compile(lambda x: model(x)), mg.ones(1, 2)
    assert compiled(x).requires_grad
    with mg.no_grad():
        assert not compiled(x).requires_grad
    with mg.autocast(device, mg.bfloat16):
        assert compiled(x).dtype is mg.bfloat16
    model[1] = nn.Tanh()
    assert_close(compiled(x), model(x))
    model[0].weight = nn.Parameter(mg.zeros(2, 2))
    assert_close(compiled(x), model(x))
    model.requires_grad_(False)
    assert not compiled(x).requires_grad


def test_many_python_values(device):
    scale, x = mg.compile(lambda x, t: x * t), mg.tensor([2])
    results = [scale(x, t) for t in (1, 1.0, True)]
    assert [y.dtype for y in results] == [mg.int64, mg.float32, mg.int64]
    assert [scale(x, t).item() for t in range(300)] == list(range(0, 600, 2))
    assert scale.compilations == 3  # for an int, for a float, and for any int


def test_special_constants(device):
    def mask(x):
        return mg.where(x > 0, x, -math.inf), x + math.nan, 1 / (x * -0.0), x.long().clip(max=-(2**63))

    x = mg.tensor([-1.0, 2.0])
    for got, expected in zip(mg.compile(mask)(x), mask(x), strict=True):
        assert_close(got, expected)


def test_what_came_before_an_exception_stands(device):
    def run(wrap):
        mg.manual_seed(0)
        model, buffer, x = nn.Linear(2, 2), mg.zeros(2), mg.ones(2)
        optimizer = mg.optim.SGD(model.parameters(), lr=1.0)

        @wrap
        def step(x):
            model.eval()
            optimizer.param_groups[0]["lr"] = 0.5
            model(F.dropout(x)).sum().backward()
            optimizer.step()
            buffer[0] += 1
            x += 1
            raise KeyError("midway")

        for _ in range(3):
            with pytest.raises(KeyError, match="midway"):
                step(x)
        return [y.tolist() for y in (model.weight, model.weight.grad, buffer, x, mg.rand(3))], model.training

    assert run(mg.compile) == run(lambda function: function)


@pytest.mark.parametrize("where", ["in the function", "while compiling"])
def test_an_interrupt_loses_nothing(device, where, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    w, kept = leaf([1.0, 2.0]), []

    def step():
        kept.append((w * w).sum())
        w.data *= 3
        return interrupt() if where == "in the function" else None

    add = mg.compile(lambda: w.data.add_(1))
    add(), add(), add()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("minigrad.jit.tracing.capture.schedule", interrupt)
        mg.compile(step)()
    add()
    kept[0].backward()
    assert (w.tolist(), kept[0].item(), w.grad.tolist()) == ([13, 16], 41, [8, 10])


def test_allocations_between_replays(device):
    def make():
        mg.manual_seed(1)
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        optimizer = mg.optim.Adam(model.parameters(), lr=0.01)

        def step(x):
            loss = (model(x) * mg.tensor([1.0, 2.0] * 8)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    eager, compiled, x, kept = make(), mg.compile(make()), mg.randn(8, 16), []
    for i in range(6):
        assert_close(compiled(x), eager(x))
        kept += [(i, mg.full((4**n,), i)) for n in range(8)]
        del kept[::3]
        if device == "cuda":
            device.xp.get_default_memory_pool().free_all_blocks()
    assert all(set(block.tolist()) == {i} for i, block in kept)


@NOT_ON_XPU
def test_steady_step_copies_no_state(device, monkeypatch):
    w = mg.randn(64, 64, requires_grad=True)
    step, evaluate = descending(w, mg.optim.AdamW([w])), mg.compile(lambda: w.detach().sum())
    step(), evaluate()
    copied = []
    for name in ("copy", "assign"):
        original = getattr(device, name)
        monkeypatch.setattr(type(device), name, lambda _, *x, f=original: copied.append(x[0].size) or f(*x))
    for _ in range(3):
        step(), evaluate()
    assert copied == [1] * 3  # evaluate's result
    assert step.explain().bytes_moved < 6.1 * w.meta.nbytes  # the weight and two moments, in and out


def test_in_place_stores_follow_all_readers(device):
    a, b, square = mg.tensor([1.0, 2.0]), mg.tensor([10.0, 20.0]), mg.arange(64.0 * 64).view(64, 64)

    @mg.compile
    def shuffle():
        old = a.clone()
        a.copy_(b)
        b.copy_(old.flip(0))
        square.copy_(square.T + 1)
        return old

    assert [shuffle().tolist() for _ in range(3)] == [[1, 2], [10, 20], [2, 1]]
    assert (a.tolist(), b.tolist()) == ([20, 10], [1, 2])
    assert_close(square, np.arange(64.0 * 64).reshape(64, 64).T + 3)


def test_arguments_that_share_memory(device, mode):
    state = mg.zeros(2)

    @mode
    def bump(a, b):
        a += 1
        state.add_(10)
        return b * 1

    x, y = mg.zeros(2), mg.zeros(2)
    results = [bump(*pair).tolist()[0] for pair in [(x, y), (x, x), (x, x.detach()), (y, state), (state, x), (x, y)]]
    assert (results, state.tolist()) == ([0, 2, 3, 40, 3, 1], [61, 61])


def test_parameter_passed_as_an_argument(device):
    w = leaf([1.0])
    optimizer = mg.optim.SGD([w], lr=0.25)

    @mg.compile
    def step(x):
        (x * x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(w), step(w)
    other = leaf([3.0])
    step(other)
    assert (w.item(), other.grad.item()) == (0.25, 6)


def test_gradients_accumulate_across_calls(device):
    w = leaf([1.0, 2.0])
    accumulate = mg.compile(lambda x: (w * x).sum().backward())
    for _ in range(2):
        for x in (1.0, -3.0, 7.0):
            accumulate(mg.full((2,), x))
        assert w.grad.tolist() == [5, 5]
        w.grad = None
    assert accumulate.compilations == 2


def test_hand_written_update(device):
    w = leaf([4.0])

    @mg.compile
    def step():
        w.grad = None
        (w * w).sum().backward()
        w.data = w.data - 0.25 * w.grad

    assert [step() or (w.item(), w.grad.item()) for _ in range(3)] == [(2, 8), (1, 4), (0.5, 2)]
    assert step.compilations == 1


def test_containers_methods_and_nesting():
    @dataclasses.dataclass
    class Pair:
        x: mg.Tensor
        scale: int

    class Model(nn.Module):
        @mg.compile
        def forward(self, pair, *, extra):
            return {"top": inner(pair.x * pair.scale).topk(1), "same": extra["y"], "label": ["text", None]}

    inner, y = mg.compile(mg.neg), mg.ones(1)
    result = Model()(Pair(mg.tensor([3.0, 1.0]), 2), extra={"y": y})
    assert (result["top"].values.item(), result["top"].indices.item(), result["label"]) == (-2, 1, ["text", None])
    assert result["same"] is y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.numpy(),
        lambda x: x.topk(x.long()[0]).values,
    ],
)
def test_fullgraph_names_the_line_that_reads_data(function):
    with pytest.raises(mg.CompileError, match=f"test_compile.py:{function.__code__.co_firstlineno}: .* data"):
        mg.compile(fullgraph=True)(function)(mg.ones(2))
    with pytest.raises(mg.CompileError, match="fullgraph"):
        mg.compile(lambda x: function(x + 1), fullgraph=True).explain(mg.ones(2))
    assert_close(mg.tensor(mg.compile(function)(mg.ones(2))), mg.tensor(function(mg.ones(2))))


def test_nothing_is_silently_detached():
    w = leaf([1.0])
    y = mg.compile(lambda: w * 2)()
    assert mg.autograd.grad(y + w, w)[0].item() == 3
    backward, double = mg.compile(lambda x: (x * 5).backward()), mg.compile(lambda: w * 2)
    for _ in range(3):
        backward(w * 3), backward(double())
    assert w.grad.item() == 3 * (15 + 10)


def test_a_model_moves_after_a_compiled_call(device):
    with mg.device("cpu"):
        model, x = mg.compile(nn.Linear(2, 2)), mg.ones(2)
        before = model(x)
    assert_close(model.to(device)(x.to(device)), before)


def test_a_compiled_function_has_the_attributes_of_the_plain_one():
    def scale(x, by=1):
        return x * by * scale.k

    scale.k, compiled, x = 2, mg.compile(scale), mg.ones(())
    assert [compiled(x).item() for _ in range(3)] == [2] * 3
    compiled.k, compiled.__defaults__, compiled._cache = 3, (5,), {}
    assert (compiled(x).item(), scale._cache, compiled.__name__) == (15, {}, "scale")
    compiled.__name__ = "other"
    assert (compiled.__defaults__, compiled.__name__, scale.__name__) == ((5,), "other", "other")
    del compiled.k
    assert not hasattr(scale, "k")


def test_a_method_under_another_decorator():
    class Doubled:
        def __init__(self, function):
            self.function = function

        def __call__(self, *args):
            return self.function(*args) * 2

        def __get__(self, instance, owner):
            return functools.partial(self, instance)

    class Model:
        k, run = 3, mg.compile(Doubled(lambda self, x: x * self.k))

    model = Model()
    assert [model.run(mg.ones(())).item() for _ in range(3)] == [6] * 3
    model.k = 4
    assert (model.run(mg.ones(())).item(), model.run.function(model, 1)) == (8, 4)


def test_a_class_method():
    class OfClass:
        def __init__(self, function):
            self.function = function

        def __call__(self, *args):
            return self.function(*args)

        def __get__(self, instance, owner):
            return functools.partial(self, owner)

    class Model:
        k, run = 3, mg.compile(OfClass(lambda cls, x: x * cls.k))

    class Other(Model):
        k = 5

    assert [each.run(mg.ones(())).item() for each in (Model, Other, Other()) * 3] == [3, 5, 5] * 3


@pytest.mark.parametrize("waits_with", ["future", "lock"])
def test_a_call_may_wait_for_another_threads_call(device, waits_with):
    total, done = mg.zeros((), device=device), threading.Lock()

    def inner(x):
        try:
            return step(x, False)
        finally:
            done.release()

    @mg.compile
    def step(x, outer):
        total.add_(x)
        if outer:
            done.acquire()
            future = pool.submit(inner, x * 2)
            assert waits_with == "future" or done.acquire(timeout=60)
            x = future.result(60)
            done.locked() and done.release()
        return total + x

    with ThreadPoolExecutor(1) as pool:
        assert [step(mg.ones((), device=device), True).item() for _ in range(3)] == [8, 14, 20]


def test_threads_take_turns_although_the_python_runs():
    total, calls = mg.zeros(()), []

    @mg.compile
    def step():
        before = total + 1
        calls.append(time.sleep(0))  # which lets another thread run
        total.copy_(before)

    with ThreadPoolExecutor(4) as pool:
        [future.result() for future in [pool.submit(step) for _ in range(200)]]
    assert total.item() == len(calls) == 200


def test_explain_names_the_op_that_must_run_at_once(registries):
    scale = [2]
    op = mg.register_op("scaled", forward=lambda xp, x: x * scale[0], infer_meta=lambda x: x)
    step = mg.compile(lambda x: op(x.exp() + 1).sin() * 2, fullgraph=True)
    report = step.explain(mg.ones(3))
    assert (report.mode, report.launches) == ("pause", 3) and "its code for scaled uses `scale`" in report.why[0]
    assert_close(step(mg.ones(3)), np.full(3, np.sin(2 * np.e + 2) * 2, np.float32))


def test_explain_names_the_index_that_could_be_caught():
    def lookup(table, ids):
        try:
            return nn.functional.embedding(ids, table * 2).exp()
        except IndexError:
            return None

    report = mg.compile(lookup).explain(mg.ones(3, 2), mg.tensor([1]))
    assert (report.mode, report.launches) == ("pause", 4)
    assert report.why[0].endswith("it could catch an error of embedding, which must run at once")
    assert "fused exp" in str(report) and "fused exp" not in str(
        mg.compile(lookup).explain(mg.ones(3, 2), mg.tensor([3]))
    )


def test_an_except_does_not_swallow_the_bad_index_of_an_earlier_line():
    @mg.compile
    def step(x, ids):
        y = x[(x @ x).long() + ids]
        try:
            return y.sum().item()
        except IndexError:
            return None

    with pytest.raises(IndexError):
        step(mg.ones(2), mg.tensor([5]))


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("bad_calls", [(0,), (4, 5)])
@pytest.mark.parametrize("where", ["ids", "targets"])
def test_a_bad_batch_has_the_effects_that_it_has_in_the_plain_call(device, logs, bad_calls, where):
    if device == "cuda" and not logs and bad_calls[0]:
        pytest.skip("a replay on a GPU reports a bad index at the next read")

    def run(wrap):
        mg.manual_seed(0)
        table, state, losses = nn.Embedding(4, 4), {"total": mg.zeros(()), "count": mg.zeros(())}, []

        @wrap
        def step(ids, targets):
            state["count"] += 1
            ids = ids[:, 1:].masked_fill(mg.rand(1, 2) < 0, 0)
            loss = nn.functional.cross_entropy(nn.functional.dropout(table(ids))[0], targets.view(-1) - 1)
            state["total"] = state["total"] + loss.detach()
            if logs:
                losses.append(loss.detach())

        for i in range(8):
            batch = {"ids": mg.tensor([[7, 1, 2]]), "targets": mg.tensor([[1, 4]])}
            batch[where] += 3 * (i in bad_calls)
            with pytest.raises(IndexError) if i in bad_calls else contextlib.nullcontext():
                step(**batch)
        return mg.stack([*state.values(), *losses])

    assert_close(run(mg.compile), run(lambda function: function))


COMPUTED = {
    "index": lambda h: mg.ones(4)[h.abs().long()].sum(),
    "target": lambda h: nn.functional.cross_entropy(h, h.abs().amax(1).long()),
    "position": lambda h: mg.ones(2)[h.abs().argmax(1)].sum(),
    "top positions": lambda h: mg.ones(2, 2).gather(1, h.abs().topk(1).indices).sum(),
    "ignored": lambda h: nn.functional.cross_entropy(h[:, :2], mg.cat([h, 0 * h[:, :1]], 1).argmax(1), ignore_index=3),
    "probability": lambda h: nn.functional.binary_cross_entropy(h.abs(), mg.ones(2, 3)),
    "weights": lambda h: mg.multinomial(1 - h.abs(), 1).sum().float(),
}


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("name", COMPUTED)
@pytest.mark.slow
def test_a_bad_value_out_of_a_layer_raises_at_its_line(device, name, logs):
    """The bad calls are watched and not, and come before and after the plans are built."""
    if device == "cuda" and not logs:
        pytest.skip("a replay on a GPU reports a bad value at the next read")

    def run(wrap):
        mg.manual_seed(0)
        state, log, errors = {"total": mg.zeros(())}, [], []

        @wrap
        def step(x):
            loss = COMPUTED[name](x @ mg.eye(3))
            state["total"] = state["total"] + loss
            if logs:
                log.append(loss)

        for i in range(24):
            try:
                step(mg.tensor([[0.5, 0.25, 0.125], [0.25, 0.5, 9 if i in (0, 3, 11, 12, 13, 14, 20) else 0.125]]))
            except (IndexError, ValueError) as error:
                errors.append((i, type(error)))
        return mg.stack([state["total"], *log]), errors

    (got, raised), (wanted, errors) = run(mg.compile), run(lambda function: function)
    assert raised == errors and len(errors) == 7
    assert_close(got, wanted)


def fails_above_8(xp, x):
    return xp.exp(x) * {False: 1}[bool(x.max() > 8)]


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("where", ["op", "backward", "kernel in a composite", "kernel in a backward"])
def test_an_error_in_code_of_the_users_raises_at_its_line(device, registries, where, logs):
    """The code has no state, so the step replays unless it logs. The bad calls are watched and not."""
    op = mg.register_op("op", infer_meta=lambda x: x, forward=fails_above_8)
    late = mg.register_op(
        "late", infer_meta=lambda x: x, forward=lambda xp, x: x, backward=lambda s, g: op(s.inputs[0])
    )
    if "kernel" in where:
        if device == "xpu":
            pytest.skip("the XPU has no Python kernels")
        mg.register_kernel("cos" if "backward" in where else "erf", device, lambda x: x * {False: 1}[bool(x.max() > 8)])
    compute = {
        "op": lambda h: op(h.detach()) * h,
        "backward": late,
        "kernel in a composite": lambda h: F.gelu(h.detach() * 2) * h,
        "kernel in a backward": mg.sin,
    }[where]

    def run(wrap):
        w, state, log, errors = leaf([1.0, 1.0]), {"count": mg.zeros(()), "total": mg.zeros(2)}, [], []

        @wrap
        def step(x):
            state["count"] += 1
            compute(x * w).sum().backward()
            state["total"], w.grad = state["total"] + w.grad, None
            if logs:
                log.append(state["total"])

        for i in range(16):
            try:
                step(mg.tensor([1.0, 9 if i in (0, 8, 9, 14) else 2]))
            except KeyError:
                errors.append(i)
        return mg.stack([state["count"] + mg.zeros(2), state["total"], *log]), errors, step

    (got, raised, step), (wanted, errors, _) = run(mg.compile), run(lambda function: function)
    assert raised == errors == [0, 8, 9, 14]
    assert_close(got, wanted)
    assert bool(step._jit.history.counts["replayed"]) != logs


@pytest.mark.parametrize("where", ["loss", "input of a layer whose bias alone trains"])
def test_an_op_of_the_users_raises_though_only_a_gradient_is_used(device, registries, where):
    op = mg.register_op("op", infer_meta=lambda x: x, forward=fails_above_8, backward=lambda ctx, g: g)
    w = leaf([1.0, 1.0])
    optimizer = mg.optim.SGD([w], lr=1)

    @mg.compile
    def step(x):
        (op(w + x) if where == "loss" else F.layer_norm(op(x), (2,), None, w)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        step(mg.ones(2))
    with pytest.raises(KeyError):
        step(mg.full((2,), 20.0))
    assert w.tolist() == [-3, -3] and step._jit.history.counts["replayed"] >= 3


def test_an_op_of_the_users_raises_though_only_an_empty_slice_is_read(registries):
    op = mg.register_op("op", infer_meta=lambda x: x, forward=fails_above_8)
    step = mg.compile(lambda x: op(x)[:0].sum())
    assert [step(mg.ones(2)).item() for _ in range(3)] == [0] * 3
    with pytest.raises(KeyError):
        step(mg.full((2,), 9.0))


def test_the_writes_before_an_op_that_breaks_its_promise_stand_in_a_replay(device, registries):
    op, count = mg.register_op("op", infer_meta=lambda x: x, forward=lambda x: x[x > 0]), mg.zeros(())
    step = mg.compile(lambda x: count.add_(1) * op(x))
    for _ in range(3):
        step(mg.ones(2))
    with pytest.raises(RuntimeError, match="infer_meta promised"):
        step(mg.tensor([1.0, -1.0]))
    assert (count.item(), step._jit.history.counts["replayed"]) == (4, 3)


def test_explain_when_a_later_backward_calls_a_python_kernel(registries):
    mg.register_kernel("cos", "cpu", lambda x: np.cos(x))
    report = mg.compile(lambda w: w.sin().sum(), check=True).explain(leaf([1.0]))
    assert (report.mode, report.backward.host_calls) == ("re-run", 1)


def test_a_debugger_that_starts_late_sees_the_python_run():
    step, x, called = mg.compile(function := lambda x: x * 2), mg.ones(1), []
    step(x), step(x), step(x)
    before = sys.gettrace()
    sys.settrace(lambda frame, *event: called.append(frame.f_code))
    try:
        step(x)
    finally:
        sys.settrace(before)
    assert function.__code__ in called


@pytest.mark.devices("kl3")
def test_a_core_program_may_have_state(device, registries):
    counter = itertools.count(1)

    def counts(cores, x, out):
        for tile in cores.tiles(x.shape, x.size):
            tile.store(out, tile.load(x) * next(counter))

    op = mg.register_op("op", infer_meta=lambda x: x, forward=lambda x: x)
    mg.register_kernel(op, "xpu", mg.xpu.CoreProgram(counts))
    step, x = mg.compile(lambda x: 10 * op(x) + op(x)), mg.ones(1)
    assert "its code for op uses `counter`" in step.explain(x).why[0]
    assert [step(x).item() for _ in range(4)] == [12, 34, 56, 78]


@pytest.mark.parametrize(("name", "mode"), [("index", "pause"), ("top positions", "re-run"), ("position", "re-run")])
def test_only_an_index_without_a_bound_makes_a_rerun_pause(name, mode):
    step, x = mg.compile(lambda x: COMPUTED[name](x @ mg.eye(2)), check=True), mg.full((2, 2), 0.5)
    report = step.explain(x)
    step(x)
    assert (report.mode, step.compilations) == (mode, 2 if mode == "pause" else 1)
    assert mg.compile(lambda x: COMPUTED[name](x @ mg.eye(2))).explain(x).mode == "replay"


def test_good_positions_replay_though_the_table_is_smaller_than_their_bound():
    step = mg.compile(lambda x: mg.arange(2)[(x @ mg.eye(3)).argmax(1)])
    assert [step(mg.tensor([[1.0, 2, 0]])).item() for _ in range(4)] == [1] * 4
    assert step._jit.history.counts["replayed"] == 3


def test_a_bad_id_from_a_large_corpus_raises_at_its_line():
    corpus, table, done = mg.arange(2_000_000) % 4, mg.ones(3, 2), []

    @mg.compile
    def step(starts):
        ids = mg.stack([corpus[start + mg.arange(2)] for start in starts])
        done.append(nn.functional.embedding(ids, table))

    with pytest.raises(IndexError, match="index 3 is out of range"):
        step(mg.arange(32))
    assert not done


@pytest.mark.devices("kl3")
@pytest.mark.parametrize("error", [KeyError, mg.xpu.Error])
def test_the_writes_before_a_failing_core_program_stand_in_a_replay(device, registries, error):
    def looks_up(cores, x, out):
        for tile in cores.tiles(x.shape, x.size):
            tile.store(out, values := tile.load(x))
        return {0: 0, 1: 1}[int(values.max())]  # a status

    op, count = mg.register_op("op", infer_meta=lambda x: x, forward=lambda x: x), mg.zeros(())
    mg.register_kernel(op, "xpu", mg.xpu.CoreProgram(looks_up))
    step = mg.compile(lambda x: count.add_(1) * op(x.to("xpu")))
    for _ in range(3):
        step(mg.zeros(1, device="cpu"))
    with pytest.raises(error):
        step(mg.full((1,), 2.0 if error is KeyError else 1.0, device="cpu"))
    assert (count.item(), step._jit.history.counts["replayed"]) == (4, 3)


def test_an_error_after_a_write_is_not_mended_by_calling_again(monkeypatch):
    """As a signal's handler may raise one."""

    def run_and_fail(*given, run=mg.jit.plans.plan.Plan.run):
        run(*given)
        raise ValueError("timed out")

    count = mg.zeros(())
    step = mg.compile(lambda: count.add_(1))
    step(), step()
    monkeypatch.setattr("minigrad.jit.plans.plan.Plan.run", run_and_fail)
    with pytest.raises(ValueError, match="timed out"):
        step()
    assert count.item() == 3


def test_a_python_kernel_that_a_step_does_not_use_leaves_its_trace_short(registries):
    w, x = leaf([1.0, 2.0]), mg.ones(2)

    def nodes():
        step = mg.compile(lambda: F.gelu(x * w).sum().backward() or setattr(w, "grad", None), check=True)
        step()
        return [len(entry.nodes) for entry in step._jit.cache.plans]

    before = nodes()
    mg.register_kernel("cos", "cpu", lambda x: np.cos(x))
    assert nodes() == before


def test_a_kernel_without_state_for_an_op_alone_leaves_a_rerun_fused(registries):
    mg.register_kernel("tanh", "cpu", lambda x: np.tanh(x), in_compiled="alone")
    report = mg.compile(lambda x: (x + 1).tanh() * 2, check=True).explain(mg.ones(2))
    assert (report.mode, report.launches, report.host_calls) == ("re-run", 1, 0)


@pytest.mark.devices("kl3")
@pytest.mark.filterwarnings("error")
def test_a_fallback_warning_that_is_an_error_is_raised(device, registries, mode, monkeypatch):
    monkeypatch.setattr("minigrad.plugins.fallback._warned", set())
    op = mg.register_op("op", infer_meta=lambda x: x, forward=lambda x: x * 2)
    with pytest.raises(UserWarning, match="using the CPU"):
        mode(op)(mg.ones(2))


def test_a_dtype_and_a_device_take_no_attributes_that_a_replay_would_miss(device):
    for fixed in (mg.float32, device):
        with pytest.raises(AttributeError):
            fixed.scale = 2
        assert not hasattr(fixed, "__dict__")


def test_a_setting_that_wants_a_gradient_is_refused(mode):
    q = mg.randn(1, 2, 4)
    with pytest.raises(TypeError, match="scale must be one number, and gets no gradient"):
        mode(lambda: nn.functional.scaled_dot_product_attention(q, q, q, scale=leaf(0.3)))()


def test_a_method_replaced_before_the_fused_backward_is_refused(monkeypatch):
    loss = mg.compile(lambda w: w.tanh().sum())(leaf([1.0]))
    monkeypatch.setattr(mg.Tensor, "__mul__", lambda a, b: a)
    with pytest.raises(mg.CompileError, match=r"Tensor\.__mul__ was replaced"):
        loss.backward()


def test_a_replaced_method_stays_in_place_for_other_threads(monkeypatch, registries):
    seen, exp = [], lambda self: self
    op = mg.register_op("op", infer_meta=lambda x: x, forward=lambda x: seen.append(mg.Tensor.exp) or x)
    for module in ("tracing.errors", "tracing.call_trace"):  # so that it looks while the plan runs
        monkeypatch.setattr(f"minigrad.jit.{module}.users_code", lambda call: None)
    monkeypatch.setattr(mg.Tensor, "exp", exp)
    mg.compile(lambda x: op(x.softmax(0)))(mg.ones(2))
    assert seen == [exp]


def test_a_bare_raise_sees_the_error_that_the_caller_handles():
    @mg.compile
    def scale(x):
        try:
            raise
        except KeyError:
            return x * 2
        except RuntimeError:
            return x * 3

    assert [scale(mg.ones(())).item() for _ in range(4)] == [3] * 4
    try:
        raise KeyError
    except KeyError:
        assert scale(mg.ones(())).item() == 2


def test_explain_when_a_written_tensor_is_used_after_a_pause(device):
    w = mg.zeros(2)
    first = w[:1]

    @mg.compile
    def step(x):
        w.add_(1)
        y = x * 2
        return y * y.sum().item() + w + first

    assert (step.explain(mg.ones(2)).mode, w.tolist(), first.tolist()) == ("pause", [0, 0], [0])
    assert step(mg.ones(2)).tolist() == [10, 10]


def test_a_call_that_polls_gives_way_in_the_end(monkeypatch):
    monkeypatch.setattr("minigrad.jit.threads.MOST_LOOKS", 2)
    flag = mg.zeros(())

    @mg.compile
    def step(waits):
        if not waits:
            return flag.add_(1)
        future, end = pool.submit(step, False), time.monotonic() + 60
        while not (flag > 0).item() and time.monotonic() < end:
            pass
        return future.result(0.1 + end - time.monotonic())

    with ThreadPoolExecutor(1) as pool:
        assert step(True).item() == 1


def test_another_thread_writes_while_the_plan_runs(registries, monkeypatch):
    total, others = mg.zeros(()), []

    def starts_a_write(x):
        others.append(threading.Thread(target=total.add_, args=(100,)))
        others[-1].start()
        others[-1].join(0.05)
        return x

    op = mg.register_op("op", infer_meta=lambda x: x, forward=starts_a_write)
    monkeypatch.setattr("minigrad.jit.tracing.call_trace.why_at_once", lambda *call: "")
    step = mg.compile(lambda x: (total.add_(1), op(x))[1], check=True)
    for _ in range(3):
        step(mg.ones(2)), others[-1].join()
    assert total.item() == 303


@mg.compile
def doubled(x):
    return x * 2


def test_a_compiled_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_a_call_without_ops_is_not_said_to_replay():
    assert mg.compile(lambda x: x).explain(mg.ones(2)).mode == "re-run"


def test_two_threads(device):
    count = mg.zeros(())
    step = mg.compile(lambda x: count.add_(1) * 0 + x)
    results = {1.0: [], 2.0: []}

    def work(x):
        results[x] += [step(mg.tensor(x, device=device)).item() for _ in range(200)]

    threads = [threading.Thread(target=work, args=(x,)) for x in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, count.item()) == ({1.0: [1] * 200, 2.0: [2] * 200}, 400)


def test_host_calls_and_transfers_between_segments(device):
    def function(x):
        top = (x.to(device) * 2).topk(2).values
        return (top.exp() * 1j).sum().imag.cpu() + x

    x, compiled = mg.tensor([0.1, 0.3, 0.2], device="cpu"), mg.compile(function)
    for _ in range(2):
        assert_close(compiled(x), function(x))
    assert compiled.explain(x).host_calls >= 1
