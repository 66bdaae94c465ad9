"""`backward()` outside a compiled function. Eager mode, which other tests hold against PyTorch, is the reference."""

import contextlib
import copy
import gc
import tracemalloc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, leaf, required

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential

X, G = [0.5, -2.0, 3.0], [1.5, -0.25, 2.0]


def language_model(lib, dropout=0.0):
    """It has tied weights, a frozen one, a buffer that it updates, and a head that the loss does not use."""

    class Model(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.up = lib.nn.Embedding(11, 8), lib.nn.LayerNorm(8), lib.nn.Linear(8, 8)
            self.head, self.spare = lib.nn.Linear(8, 11, bias=False), lib.nn.Parameter(lib.ones(11))
            self.head.weight, self.drop = self.embed.weight, lib.nn.Dropout(dropout)
            self.norm.bias.requires_grad_(False)
            self.register_buffer("calls", lib.zeros(()))

        def forward(self, ids, targets):
            self.calls += 1
            x = self.embed(ids)
            h = self.up(self.norm(x))
            logits = self.head(x + self.drop(0.5 * h * (1 + (0.8 * (h + 0.04 * h * h * h)).tanh())) / self.calls)
            return logits * self.spare, lib.nn.functional.cross_entropy(logits, targets)

    return Model()


def batch(lib, seed):
    return [lib.tensor(part) for part in np.random.default_rng(seed).integers(0, 11, (2, 6))]


def assert_same_gradients(model, reference, tolerance=None):
    for (name, p), q in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None), name
        if p.grad is not None:
            assert_close(p.grad, q.grad.detach().float().numpy(), tolerance, name)


@NOT_ON_XPU
def test_training_with_accumulation_as_in_pytorch(device):
    torch = required("torch")
    theirs, ours = language_model(torch), mg.compile(language_model(mg), mode="reduce-overhead", fullgraph=True)
    ours.load_state_dict({name: mg.tensor(x.numpy()) for name, x in theirs.state_dict().items()})
    runs = [(lib, model, lib.optim.SGD(model.parameters(), lr=0.1)) for lib, model in ((mg, ours), (torch, theirs))]
    for step in range(4):
        for lib, model, optimizer in runs:
            optimizer.zero_grad()
            for micro in range(3):
                _, loss = model(*batch(lib, 3 * step + micro))
                (loss * -1024 / 3).backward()
                with lib.no_grad():
                    assert not model(*batch(lib, 99))[1].requires_grad
            for p in (p for p in model.parameters() if p.grad is not None):
                p.grad /= -1024
            optimizer.step()
        assert_same_gradients(ours, theirs, 1e-4)
    assert ours.spare.grad is None and ours._orig_mod.calls.item() == 24
    assert ours.compilations == 3  # forward, backward, and without grad


@NOT_ON_XPU
def test_a_steady_loop_is_fused_and_copies_little(device, monkeypatch):
    eager = language_model(mg)
    model, data = mg.compile(copy.deepcopy(eager)), batch(mg, 0)
    optimizer = mg.optim.SGD(model.parameters(), lr=0.1)

    def launches(model):
        with mg.profile() as forward:
            loss = model(*data)[1]
        with mg.profile() as backward:
            loss.backward()
        return np.array([forward.launches, backward.launches])

    assert (2 * launches(model) <= launches(eager)).all()
    for _ in range(2):
        optimizer.step(), optimizer.zero_grad(), launches(model)
    optimizer.step(), optimizer.zero_grad()
    moved, kind = Counter(), type(device)
    for name, original in (("copy", kind.copy), ("assign", kind.assign)):

        def counted(self, array, *rest, name=name, original=original):
            moved[name, array.shape] += 1
            return original(self, array, *rest)

        monkeypatch.setattr(kind, name, counted)
    model(*data)[1].backward()
    assert model.forward._jit.history.counts["replayed"] == 3
    large = {key: count for key, count in moved.items() if len(key[1]) == 2}
    if device.type == "cpu":  # new weights in, logits out
        assert large == {("assign", (11, 8)): 1, ("assign", (8, 8)): 1, ("copy", (6, 11)): 1}


def test_each_call_is_differentiated_at_its_own_values(device):
    def run(wrap):
        mg.manual_seed(1)
        w, x = leaf(X), leaf(G)
        block = wrap(lambda x: F.dropout((x * w).sum() * x.tanh(), 0.3) * w)

        @wrap
        def shrink():
            w.data *= 0.5

        results = [block(block(x * 2) + 1), block(x * 3)]
        shrink()
        results.append(block(x * 4))
        w.data += 1
        x.data *= 3
        w.register_hook(lambda g: g * g)
        found = [g for i in (1, 0, 2, 1) for g in mg.autograd.grad(results[i], [w, x], mg.tensor(G), retain_graph=True)]
        results[2].backward(mg.tensor(X))
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            results[2].backward(mg.tensor(X))
        return [*results, *found, w.grad, x.grad, w, block(x * 2)]

    for got, wanted in zip(run(mg.compile), run(lambda f: f), strict=True):
        assert_close(got, wanted, 1e-4)


class Fork(mg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.positive = x > 0
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, a, b):
        return a * 2 + mg.where(ctx.positive, b * 3, 1.0)


@pytest.mark.devices("kl3")  # which needs no C compiler for its many plans
@pytest.mark.parametrize("used", [(0,), (1,), (2,), (3,), (0, 2), (0, 1, 2, 3, 4)])
def test_results_that_get_no_gradient_cost_nothing(device, used):
    def run(wrap):
        u, v, w = leaf(X), leaf([0.0, 1.0, 4.0]), leaf(G)

        def function(u):
            a, b = Fork.apply(u * w)
            a.register_hook(lambda g: g * 5)
            return a, b * (v * w * w).sqrt(), (a * a).floor() + u.exp(), Fork.apply(v)[0], u[1:]  # sqrt'(0) is inf

        results = wrap(function)(u)
        mg.autograd.backward([results[i] for i in used], [mg.tensor(G[: len(results[i])]) for i in used])
        return u.grad, v.grad, w.grad

    for got, wanted in zip(run(mg.compile), run(lambda f: f), strict=True):
        assert got is None if wanted is None else assert_close(got, wanted) is None


@NOT_ON_XPU
def test_autocast_and_dropout(device):
    models = [eager := language_model(mg, dropout=0.25), mg.compile(copy.deepcopy(eager))]
    for model in models:
        mg.manual_seed(2)
        with mg.autocast(device.type, mg.bfloat16):
            results = [model(*batch(mg, seed)) for seed in range(2)]
        for logits, loss in results:
            (loss + (logits * logits).mean() / 50).backward()
    assert_same_gradients(*models, 3e-2)


@pytest.mark.devices("kl3")
def test_written_tensors_and_new_leaves_stay_on_the_tape(device):
    def run(wrap):
        w, total, rows, x = leaf(X), mg.zeros(3), mg.ones(2, 3), mg.tensor(G)

        @wrap
        def function(row, x):
            total.add_(w * w)
            row.mul_(w)
            made = mg.ones(3, requires_grad=True)
            return made, x.requires_grad_() * made * total

        for _ in range(3):
            made, y = function(rows[0], x)
        (y.sum() + (rows * rows).sum() - total[1]).backward()
        return w.grad, x.grad, made.grad

    for got, wanted in zip(run(mg.compile), run(lambda f: f), strict=True):
        assert_close(got, wanted)


@pytest.mark.devices("kl3")
def test_accumulating_inside_with_a_step_of_its_own(device, mode):
    w, seen = leaf(X), np.array(X)
    optimizer = mg.optim.SGD([w], lr=0.25)
    micro, step = mg.compile(lambda x: (w * w * x).sum().backward()), mode(lambda: (optimizer.step(), w.grad.sum()))
    for _ in range(3):
        for scale in (1, -0.5, 0.25):
            micro(mg.tensor(G) * scale)
        step(), optimizer.zero_grad()
        seen -= 0.25 * 2 * seen * G * 0.75
    assert_close(w, seen)
    assert micro.compilations == 2


@pytest.mark.devices("kl3")
def test_what_it_refuses(device):
    w = leaf(X)
    h, total = mg.compile(lambda: (h := w.exp(), h.sum()))()
    for attempt, message in [
        (lambda: total.backward(create_graph=True), "differentiates once"),
        (lambda: mg.autograd.grad(total + h.sum(), h), "computed from another"),
        (lambda: h.retain_grad() or total.backward(), "computed from another"),
    ]:
        with pytest.raises(mg.CompileError, match=message):
            attempt()
    assert w.grad is None


@pytest.mark.parametrize("kept", [False, True])
def test_python_in_the_backward_runs_when_backward_does(device, kept):
    def run(wrap):
        w, seen, last, factor, maps = leaf(X), [], mg.zeros(3), [1.0], []

        class Reverse(mg.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 1

            @staticmethod
            def backward(ctx, g):
                return g * -factor[0]

        @wrap
        def function(x):
            h = (w * x).tanh()
            h.register_hook(lambda g: seen.append(g.sum().item()))
            h.register_hook(lambda g: last.copy_(g * 2))
            if kept:
                maps.append(h), h.retain_grad()
            return Reverse.apply(h * h).sum()

        for i in range(5):
            loss, factor[0] = function(mg.tensor(G)), i / 2
            assert len(seen) == i
            loss.backward()
        assert kept or wrap is not mg.compile or repr(loss.grad_fn) == "<compiled>"
        return [mg.tensor(seen), last, w.grad, *(h.grad for h in maps)]

    for got, wanted in zip(run(mg.compile), run(lambda f: f), strict=True):
        assert_close(got, wanted)


@pytest.mark.devices("cuda", "kl3")
@pytest.mark.parametrize("how", ["closure", "argument", "unused", "backward inside"])
def test_a_view_of_a_weight_keeps_its_hooks_and_its_gradient(device, how):
    def run(compile):
        w, g = leaf([X, G]), mg.tensor(G)
        row, found = w[1], []

        def function(*given):
            y = w[0] * (w[1] if how == "unused" else given[0] if given else row).sin()
            return y.backward(g) if how == "backward inside" else y

        function = compile(function)
        for step in range(4):
            row = w[1] if how == "argument" else row
            with row.register_hook(lambda g: g * -3) if step != 1 else contextlib.nullcontext():
                before, y = row * 2, function(*[row] * (how == "argument"))
                if y is not None:
                    found += mg.autograd.grad(y + before + row, row, g, retain_graph=True)
                    (y + before).backward(g)
        return mg.stack([*found, *w.grad])

    assert_close(run(mg.compile), run(lambda function: function))


@pytest.mark.parametrize("calls_before", [0, 3])
def test_a_hook_on_the_view_behind_a_view_is_not_passed_over(calls_before):
    w = mg.ones(4, requires_grad=True)
    square = w.view(2, 2)
    column = square.t()[0]
    function = mg.compile(lambda: column.sum().backward())
    for _ in range(calls_before):
        function()
    with square.register_hook(lambda g: g * 100):
        function()
    with w.register_hook(lambda g: g * 10):
        function()
    assert w.grad.tolist() == [calls_before + 110, 0] * 2


@pytest.mark.devices("cuda", "kl3")
def test_a_tensor_assigned_to_an_attribute_is_one_more_result(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.loss, self.total = nn.Parameter(mg.tensor(X)), None, mg.zeros(3)

        def forward(self, x, adds=False):
            self.loss, self.shape = (x * self.w).square().sum(), x.shape
            if adds:
                self.total = self.total + x
            return x * self.loss

    model = mg.compile(Model())
    for scale in (1, -2, 3):
        model.zero_grad()
        y = model(mg.tensor(G) * scale)
        model.loss.backward()
        assert_close(model.w.grad, 2 * scale**2 * np.square(G) * X)
        assert_close(y, model.loss.item() * scale * np.array(G))
    assert (model.compilations, model.explain(mg.tensor(G)).mode) == (2, "replay")
    for _ in range(4):
        model(mg.tensor(G), adds=True)
    assert_close(model.total, np.multiply(G, 4))


@pytest.mark.devices("cuda", "kl3")
def test_no_thread_overwrites_what_another_is_reading(device):
    w = leaf(X)
    function = mg.compile(lambda x: (x * w).tanh())

    def run(x):
        y = function(mg.tensor(x, device=device))
        return y, mg.autograd.grad(y, w, mg.tensor(G, device=device))[0]

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        in_use = [(x._cell.value.data, x.numpy()) for x in one.submit(run, X).result()]  # as a running op holds them
        assert_close(other.submit(run, G).result()[0], np.tanh(np.multiply(X, G)))
    for array, wanted in in_use:
        assert np.array_equal(w.device.to_numpy(array), wanted)


def test_a_model_that_was_moved_after_it_was_made(device):
    with mg.device("cpu"):
        eager = nn.Linear(2, 1).double()
    model, x = mg.compile(copy.deepcopy(eager).to(device, mg.float32)), mg.tensor([1.0, -2.0])
    for calls in range(1, 4):
        model(x).backward()
        assert (model.weight.grad.dtype, model.weight.grad.tolist()) == (mg.float32, [[calls, -2 * calls]])


def test_arguments_of_torch_compile():
    assert mg.compile(abs, disable=True) is mg.compile(disable=True)(abs) is abs
    for wrong in ({"mode": "fast"}, {"backend": "tvm"}, {"options": {"trace.enabled": True}}):
        with pytest.raises(ValueError, match="compile:"):
            mg.compile(abs, **wrong)


@pytest.mark.devices("kl3")
def test_what_is_saved_is_freed_without_the_collector(device):
    w = leaf(X)
    function = mg.compile(lambda x: (x * w).sum().exp() * 2)
    gc.disable()
    try:
        for finish in (mg.Tensor.backward, None):
            y = function(mg.tensor(G))
            saved = [*map(weakref.ref, y.grad_fn.saved_outputs)]
            y.backward() if finish else (y := None)
            assert len(saved) == 2 and [each() for each in saved] == [None, None]
    finally:
        gc.enable()


def test_explain_shows_the_backward_and_views_are_not_saved():
    w, x = nn.Parameter(mg.ones(64, 32)), mg.ones(16, 32)
    report = mg.compile(lambda x: ((x @ w.T).T.tanh() * 2 + 1).square().sum()).explain(x)
    assert report.saved_bytes == 16 * 64 * 4  # of tanh's result; all else follows from it
    assert report.backward.launches <= 3 < report.backward.eager_launches
    assert "The backward pass, for which" in str(report)


@pytest.mark.devices("kl3")
def test_pictures_show_functions_and_compiled_calls(device, tmp_path):
    def function(x):
        return Fork.apply(checkpoint(mg.compile(mg.exp), x.sin()))[0].sum()

    x = leaf(X)
    for picture, names in [(mg.viz.graph(function(x)), ["compiled"]), (mg.viz.graph(function, x), ["exp"])]:
        for view in (picture.forward, picture.backward):
            text = view.save(tmp_path / "view.dot").read_text()
            assert all(name in text for name in ["Fork", "sin", *names])
        assert picture.fusion.save(tmp_path / "fusion.dot").exists()
        assert ("computed again" in text) == (names == ["compiled"]) and "freed" not in text


def test_pictures_show_what_a_function_or_a_compiled_call_saved(tmp_path):
    class Grow(mg.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, x.exp())
            return x * x.exp()

        @staticmethod
        def backward(ctx, g):
            return g * (1 + ctx.saved_tensors[0]) * ctx.saved_tensors[1]

    x = leaf(X)
    for picture in (mg.viz.graph(Grow.apply(x).sum()), mg.viz.graph(lambda x: Grow.apply(x).sum(), x)):
        assert "saved x, a value: 24 bytes" in str(picture.backward)
    assert "saved x: 12 bytes" in str(mg.viz.graph(mg.compile(mg.sin)(x).sum()).backward)


# Activation checkpointing


def test_checkpoint_changes_no_gradient(device):
    def run(call):
        mg.manual_seed(3)
        w, x, calls = leaf([X, G, X]), leaf([G, X]), []

        def block(pair, *, scale):
            calls.append(1)
            h = F.dropout((pair["x"].relu_() @ w).tanh(), 0.3) * mg.rand(3)
            return {"deep": [call(lambda h: Fork.apply(h.sin())[0] * w[0], h) * scale]}, h.argmax()

        with mg.autocast(device.type, mg.float16):
            y = (
                call(block, {"x": x * 1}, scale=2)[0]["deep"][0]
                + call(block, {"x": mg.ones(2, 3)}, scale=3)[0]["deep"][0]
            )
        w.data += 1
        first = mg.autograd.grad(y, [w, x], mg.tensor([G, X]), create_graph=True)
        (first[0] * first[0]).sum().backward()
        return [y, *first, w.grad, x.grad, mg.rand(2)], len(calls)

    (got, runs), (wanted, _) = run(checkpoint), run(lambda function, *args, **kwargs: function(*args, **kwargs))
    for a, b in zip(got, wanted, strict=True):
        assert_close(a, b, 0)
    assert runs == 6  # two blocks: forward, and again in each of the two passes


def stack(depth, width):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.GELU())))


def test_checkpoint_lowers_the_peak_of_memory():
    model, x = stack(16, 16), mg.randn(2048, 16)

    def peak(forward):
        model.zero_grad()
        tracemalloc.start()
        try:
            forward().square().sum().backward()
            return tracemalloc.get_traced_memory()[1], model[0].weight.grad
        finally:
            tracemalloc.stop()

    (plain, wanted), (less, got) = peak(lambda: model(x)), peak(lambda: checkpoint_sequential(model, 4, x))
    assert less < 0.55 * plain
    assert_close(got, wanted, 0)


def test_checkpoint_lowers_the_memory_of_a_compiled_step():
    model, x = stack(16, 16), mg.randn(2048, 16)

    def sizes(forward):
        inside = mg.compile(lambda x: forward(x).square().sum().backward()).explain(x).arena_bytes
        outside = mg.compile(lambda x: forward(x).square().sum()).explain(x)
        return np.array([inside, outside.saved_bytes + outside.arena_bytes + outside.backward.arena_bytes])

    # With backward outside, the last segment keeps all that its tape saves, as in eager mode.
    assert (sizes(lambda x: checkpoint_sequential(model, 4, x)) < [0.7, 0.75] * sizes(model)).all()


@pytest.mark.devices("cuda", "kl3")
@pytest.mark.parametrize("where", ["backward inside", "backward outside", "around"])
def test_checkpoint_with_compile(device, where):
    w, x = leaf(X), leaf(G)

    def block(x):
        return F.dropout((x * w).sum().sin() * x, 0.3).exp()

    def inside(x):
        checkpoint(block, checkpoint(block, x)).backward(mg.tensor(G))

    twice, once = mg.compile(lambda x: checkpoint(block, checkpoint(block, x))), mg.compile(block)
    step = {
        "backward inside": mg.compile(inside),
        "backward outside": lambda x: twice(x).backward(mg.tensor(G)),
        "around": lambda x: checkpoint(once, checkpoint(once, x)).backward(mg.tensor(G)),
    }[where]
    found = []
    for each in (step, lambda x: block(block(x)).backward(mg.tensor(G))):
        mg.manual_seed(4)
        for _ in range(3):
            w.grad = x.grad = None
            each(x)
            found += [w.grad, x.grad]
    assert_close(mg.stack(found[:6]), mg.stack(found[6:]))


@pytest.mark.devices("kl3")
@pytest.mark.parametrize("kind", ["function", "compiled"])
def test_checkpoint_runs_a_whole_node_again_at_the_old_weights(device, kind):
    w = leaf(X)
    twice = (lambda: Fork.apply(w)[0]) if kind == "function" else mg.compile(lambda: w * 2)
    y = checkpoint(lambda: twice().sin())
    w.data += 1
    y.backward(mg.tensor(G))
    assert_close(w.grad, 2 * np.cos(np.multiply(X, 2)) * G + (np.less(X, 0) if kind == "function" else 0))
    assert_close(w, np.add(X, 1))


@pytest.mark.devices("cuda", "kl3")
@pytest.mark.parametrize("compiled", [None, "inside", "around"])
def test_checkpoint_runs_again_on_all_that_it_read(device, compiled):
    def run(call, compiled):
        w, frozen, calls, generator = leaf(X), mg.tensor(G), mg.zeros(()), mg.Generator(device).manual_seed(1)
        h, computed = leaf([X, G]) * w, w * 2

        def block(whole, row):
            whole *= calls.add_(1) + 1
            return (row * computed * frozen.exp() * mg.rand(3, generator=generator)).sin()

        def function(h):
            return call(mg.compile(block) if compiled == "inside" else block, h, h[1])

        y = (mg.compile(function) if compiled == "around" else function)(h)
        frozen += 1
        computed *= 3
        y.backward(mg.tensor(G))
        return mg.stack([w.grad, frozen, calls.expand(3), mg.rand(3, generator=generator)])

    assert_close(run(checkpoint, compiled), run(lambda function, *args: function(*args), None))


@pytest.mark.devices("kl3")
def test_checkpoint_of_a_compiled_function_that_is_given_its_own_weight(device):
    w = nn.Parameter(mg.tensor(X))
    y = checkpoint(mg.compile(lambda first: (w * first).sin()), w[0])
    w.data += 1
    y.backward(mg.tensor(G))
    inner = np.cos(np.multiply(X, X[0])) * G
    assert_close(w.grad, inner * X[0] + [inner @ X, 0, 0])


def test_checkpoint_keeps_the_attributes_of_a_container():
    class Batch(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value), setattr(self, key, value)

    batch, x = Batch(), leaf(X)
    batch["x"] = x
    checkpoint(lambda batch: batch.x.sin() * batch["x"], batch).sum().backward()
    assert_close(x.grad, np.sin(X) + np.cos(X) * X)


def test_checkpoint_refuses_a_function_that_changes():
    layer = nn.Dropout(0.5)
    y = checkpoint(lambda x: layer(x).exp(), leaf(X), use_reentrant=False)
    layer.eval()
    with pytest.raises(CheckpointError, match=r"test_compile_backward.py:\d+: .* other ops"):
        y.sum().backward()
    with pytest.raises(ValueError, match="segments"):
        checkpoint_sequential([abs], 2, y)
