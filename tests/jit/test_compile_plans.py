"""Which calls get a plan, how many there are, and what `explain` says about it."""

import functools
import gc
import random
import re
import sys
import weakref

import numpy as np
import pytest
from helpers import assert_close, leaf, reference_step, required

import minigrad as mg
from minigrad import nn
from minigrad.jit.plans import states
from minigrad.jit.plans.cache import MAX_PLANS, OFTEN
from minigrad.jit.proof.checking import GuardSet
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint

ON_XPU = pytest.mark.devices("kl3")  # which needs no C compiler for its many plans


def launches(function, *args):
    with mg.profile() as profile:
        function(*args)
    return profile.launches


def python_calls(function, *args):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")


def descending(weights):
    """A compiled step under autocast, which therefore keeps 16-bit copies of the weights."""

    @mg.compile(dynamic=False)
    def step(x):
        with mg.autocast(x.device, mg.bfloat16):
            for w in weights:
                x = x @ w
        with mg.no_grad():
            for w in weights:
                w.sub_(1)
        return x.float()

    return step


@pytest.mark.devices("cpu", "cuda")
def test_a_replay_calls_no_python_for_each_weight(device):
    counts = []
    for layers in (1, 6):
        step, x = descending([mg.ones(8, 8) for _ in range(layers)]), mg.ones(8, 8)
        counts.append([python_calls(step, x) if i == 4 else step(x) for i in range(5)][-1])
    assert counts[0] == counts[1]


@pytest.mark.devices("cpu", "cuda")
def test_a_16_bit_copy_follows_every_other_writer(device):
    w = mg.zeros(8, 8, requires_grad=True)
    step, plain = descending([w]), mg.compile(lambda: w.detach().add_(2).sum())
    optimizer, w.grad = mg.optim.SGD([w], lr=1), mg.ones(8, 8)
    writers = [lambda: step(mg.ones(16, 8)), plain, optimizer.step, lambda: w.detach()[0].add_(1), lambda: None]
    for write in writers * 4:
        write()
        for _ in range(2):
            wanted = w.tolist()
            assert step(mg.eye(8)).tolist() == wanted
    assert step._jit.history.counts["replayed"] > 30


def saved_for_backward(w):
    x = mg.ones(8, 8, requires_grad=True)
    y = (x * w).sum()
    return lambda: mg.autograd.grad(y, x)[0].tolist()


def reading(value):
    """It gives None once the Value has died, and until then its contents."""
    return lambda: value() and mg.Tensor._of(value(), None).tolist()


def only_an_alias(w):
    value = w.view(8, 8, 1)._now()._cell.value
    return lambda: mg.Tensor._of(value, None).view(8, 8).tolist()


def only_a_token(w):
    """Views and ties tell by this token that their base has only moved, and has not been written."""
    w._cell.value.contents, wanted = (token := object()), w.tolist()
    return lambda: wanted if w._cell.value.contents is not token else "taken for unwritten"


ONLOOKERS = {  # each holds one thing of the weight, and must never see later contents through it
    "saved for backward": saved_for_backward,
    "alias": only_an_alias,
    "weak reference": lambda w: reading(weakref.ref(w._cell.value)),
    "token": only_a_token,
}


def steady(monkeypatch):
    """A weight, a step that adds 1 to it, and a function that steps until the weight is no longer claimed anew."""
    w, claims, claim_all = mg.zeros(8, 8), [], states.claim_all
    monkeypatch.setattr(states, "claim_all", lambda *args: (claims.append(1), claim_all(*args)))
    step = mg.compile(lambda: w.add_(1).sum())

    def settle():
        for _ in range(6):
            claims.clear()
            step()
        assert not claims

    return w, step, settle


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("take", ONLOOKERS.values(), ids=ONLOOKERS)
def test_steady_steps_claim_nothing_until_someone_looks_at_a_weight(device, take, monkeypatch):
    w, step, settle = steady(monkeypatch)
    for _ in range(3):
        settle()
        wanted, read = w.tolist(), take(w)
        step()
        assert read() in (wanted, None) and w[0, 0].item() == wanted[0][0] + 1
        del read


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("keeps_the_value", [False, True])
def test_a_steady_step_notices_that_its_weight_lies_elsewhere(device, keeps_the_value, monkeypatch):
    w, step, settle = steady(monkeypatch)
    settle()
    if keeps_the_value:  # as when another plan takes the buffer
        w._cell.static.evict()
        w._cell.static.array.fill(0)
    else:
        w._cell.value = mg.full((8, 8), 60.0)._cell.value
    wanted = 7 if keeps_the_value else 61
    assert step().item() == 64 * wanted and w[0, 0].item() == wanted


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dtype", [mg.int64, mg.float16, mg.uint8], ids=str)
def test_arguments_arrive_however_they_lie(device, dtype):
    step = mg.compile(lambda a, b, c: (a + 1, b + 2, c + 3))
    data = (mg.arange(5000) % 97).to(dtype)
    for size in (1028, 6):
        for start in (0, 1, 16, 3, 0):
            given = data[start : start + size], data[32 + start : 36 + start], data[:2400].view(40, 60)
            for arguments in (given, (*given[:2], data[:2400].view(60, 40).t()), [x.clone() for x in given]):
                assert [x.tolist() for x in step(*arguments)] == [(x + i).tolist() for i, x in enumerate(arguments, 1)]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_the_reference_step_replays(device, dropout):
    step, _, ids, targets = reference_step(device, layers=1, dropout=dropout)
    step = mg.compile(step)
    assert step.explain(ids, targets).mode == "replay"
    for _ in range(5):
        step(ids, targets)
    report = step.explain(ids, targets)
    assert (report.mode, report.why, report.launches) == ("replay", [], launches(step, ids, targets))
    assert step._jit.history.counts["replayed"] >= 4 and step.compilations == 1


USES = {
    "product": lambda x, n: x * n,
    "halves": lambda x, n: (x.bfloat16() * n).float() + x.sum().half() / n,
    "comparison and where": lambda x, n: mg.where(x > n, x, -n),
    "where of halves": lambda x, n: mg.where(x > 0.6, n, x.bfloat16()).mul(3).float(),
    "power": lambda x, n: x.abs() ** (n + 3.5),
    "full": lambda x, n: x + mg.full((4,), n) + x.masked_fill(x > 0, n),
    "tensor": lambda x, n: x * mg.tensor([n, 1, 2, n]),
    "integer": lambda x, n: x + (x.long() + int(n * 64)) % 5,
    "clip": lambda x, n: x.clip(-n, 1.0),
    "dropout": lambda x, n: F.dropout(x, n),
    "temperature": lambda x, n: (x / n).softmax(0) * x,
    "checkpoint": lambda x, n: checkpoint(lambda x: (x * n).sin(), x),
}


@pytest.mark.parametrize("backward", ["inside", "outside"])
@pytest.mark.parametrize("use", USES)
def test_a_changing_number_compiles_once_more(device, use, backward):
    def run(wrap):
        mg.manual_seed(0)
        w, found = leaf([0.5, -1.0, 1.0, 0.125]), []

        @wrap
        def step(n):
            loss = USES[use](w * 1, n).square().sum()
            return loss.backward() or loss if backward == "inside" else loss

        for i in range(1, 14):
            loss = step(i / 16)
            if backward == "outside":
                loss.backward()
            found += [loss.detach()[None], w.grad]
            w.grad = None
        return mg.cat(found), step

    (got, step), (wanted, _) = run(mg.compile), run(lambda function: function)
    assert_close(got, wanted, 2e-2 if "halves" in use else None)
    assert step.compilations <= (3 if backward == "inside" else 6) and step._jit.history.counts["ran op by op"] <= 2


def test_a_changing_weight_decay_and_loss_weight_of_a_whole_step(device):
    def run(wrap):
        mg.manual_seed(0)
        model, x, weight = nn.Linear(4, 4), mg.randn(3, 4), 1.0
        optimizer = mg.optim.AdamW(model.parameters(), lr=0.1)

        @wrap
        def step():
            (model(x).square().mean() + weight * model.weight.abs().sum()).backward()
            optimizer.step(), optimizer.zero_grad()

        for i in range(1, 31):
            weight, optimizer.param_groups[0]["weight_decay"] = 1 / i, min(i, 8) / 10
            step()
        return model.weight, step

    (got, step), (wanted, _) = run(mg.compile), run(lambda function: function)
    assert_close(got, wanted, 1e-4)
    assert step.compilations == 2 and step._jit.history.counts["replayed"] > 15  # once only the loss weight changes


@ON_XPU
def test_many_lengths_run_op_by_op_and_a_few_get_plans(device):
    rng, chain = random.Random(0), lambda x: (x * 2 + 1).exp().sum()
    many, few, each = mg.compile(chain), mg.compile(chain), mg.compile(chain, dynamic=False)
    for length in [rng.randint(64, 128) for _ in range(120)]:
        assert many(mg.zeros(length)).item() == pytest.approx(length * np.e)
        few(mg.zeros(-(-length // 32) * 32)), each(mg.zeros(length % 3 + 1))
    assert (many.compilations, each.compilations, launches(many, mg.zeros(1))) == (1, 3, launches(chain, mg.zeros(1)))
    assert [launches(few, mg.zeros(n)) for n in (96, 128)] == [1, 1] and few.compilations <= 3


@ON_XPU
def test_a_growing_prompt_and_a_growing_cache_need_one_plan(device):
    model, kept = mg.compile(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))), [mg.zeros(1, 4)]
    grow = mg.compile(lambda: kept.append(mg.cat([kept.pop(), mg.ones(1, 4)])))
    with mg.no_grad():
        for _ in range(4):
            for length in range(1, 41):
                model(mg.zeros(length, dtype=mg.int64)), grow()
    assert (model.compilations, grow.compilations, kept[0].sum().item()) == (1, 1, 640)
    assert grow.explain().mode == "eager"


@pytest.mark.slow
@ON_XPU
def test_plans_are_bounded_and_not_built_again_and_again(device):
    double = mg.compile(lambda x: x * 2, dynamic=False)
    for _ in range(3):
        for length in range(1, 41):
            assert double(mg.ones(length)).sum().item() == 2 * length
            assert len(double._jit.cache.plans) <= MAX_PLANS
    cycling = mg.compile(lambda x: x * 2)
    for _ in range(300):
        for length in range(1, 25):
            cycling(mg.empty(length))
    assert cycling.compilations == MAX_PLANS
    for _ in range(300):  # the program moves on to another size
        cycling(mg.empty(99))
    assert (cycling.compilations, len(cycling._jit.cache.plans)) == (MAX_PLANS + 1, MAX_PLANS)


@ON_XPU
def test_a_replaced_model_is_freed_and_its_plan_serves_the_next(device):
    step = mg.compile(lambda x: model(x).sum().backward())
    gone = []
    for _ in range(20):
        gone.append(weakref.ref((model := nn.Linear(2, 2)).weight))
        for _ in range(4):
            model.zero_grad(), step(mg.ones(2))
        assert model.weight.grad.tolist() == [[1, 1]] * 2
    gc.collect()
    assert [weight() is None for weight in gone] == [True] * 19 + [False] and step.compilations <= 2


@ON_XPU
def test_a_model_that_is_an_argument_is_not_kept_alive(device):
    step, gone = mg.compile(lambda model, x: model(x).sum().backward()), []
    for _ in range(5):
        gone.append(weakref.ref((model := nn.Sequential(nn.Linear(2, 2)))[0].weight))
        for _ in range(4):
            model.zero_grad(), step(model, mg.ones(2))
    del model
    gc.collect()
    assert [weight() for weight in gone] == [None] * 5 and step._jit.history.counts["replayed"] >= 10


@ON_XPU
def test_the_stretches_between_pauses_are_fused(device):
    w = leaf([1.0, 2.0])

    def step(x):
        loss = ((w * x).exp() + 1).log().sum()
        if loss.item() > 0:
            (loss * 2).backward()
        w.data -= 0.125 * w.grad
        w.grad = None

    compiled, x = mg.compile(step), mg.ones(2)
    report = compiled.explain(x)
    for _ in range(4):
        compiled(x)
    assert (report.mode, compiled.compilations, w.tolist() != [1, 2]) == ("pause", 2, True)
    assert re.fullmatch(r"test_compile_plans.py:\d+: item\(\) needs a tensor's data", report.why[0])
    assert re.fullmatch(r"the ops after the pause at test_compile_plans.py:\d+", compiled.explain(x).plans[1])
    assert "is wanted after the pause at test_compile_plans.py" in str(report) and "pause at" in report.graph()
    with mg.profile() as profile:
        compiled(x)
    fused = [name for name, row in profile.kernels.items() for _ in range(row.launches) if name.startswith("fused")]
    assert fused == [kernel.name for kernel in report.kernels] and len(fused) < launches(step, x) / 2


def line_after(offset):
    return f"test_compile_plans.py:{sys._getframe(1).f_lineno + offset}"


@ON_XPU
def test_explain_names_the_line_and_the_value(device):
    losses, settings, rng, x = [], {"k": 1}, np.random.default_rng(0), mg.ones(4)
    at = [line_after(i) for i in (1, 2, 3)]
    keeping = mg.compile(lambda x: losses.append(x.sum()))
    drawing = mg.compile(lambda x: x * rng.random())
    reading = mg.compile(lambda x: x.topk(settings["k"]).values)
    assert keeping.explain(x).why == [f"{at[0]}: it changes `len(losses)` from 0 to 1"] and losses == []
    assert drawing.explain(x).why == [f"{at[1]}: it uses `rng`, which is a Generator and cannot be watched"]
    reading(x), reading(x)
    assert (reading.explain(x).mode, reading.explain(x).why) == ("replay", [])
    settings["k"] = 2
    report = reading.explain(x)
    assert report.why[1:] == [f"{at[2]}: it reads a value that has changed: `settings['k']` from 1 to 2"]
    assert report.mode == "eager" and "1 replayed" in str(report)
    assert reading.explain(mg.ones(5)).mode == "eager" and "float32[5]" in reading.explain(mg.ones(5)).why[0]
    unused = mg.compile(lambda x, *, i: x * 2)
    for i in range(5):
        unused(x, i=i)
    assert unused.explain(x, i=5).why == ["its argument `i` has changed from 3 to 4"]


@ON_XPU
def test_explain_says_why_each_plan_was_made(device):
    w, scale, smooth, at = leaf([1.0]), 1.0, False, line_after(1)
    function = mg.compile(lambda x: (x * w * scale).tanh() if smooth else (x * w * scale).relu())
    function(mg.ones(2)).sum().backward()
    smooth = True
    function(mg.ones(2))
    for scale in (2.0, 3.0):  # noqa: B007
        function(mg.ones(2))
    for _ in range(OFTEN):
        function(mg.ones(3))
    assert function.explain(mg.ones(3)).plans == [
        "the first call",
        "a backward pass",
        f"{at} calls tanh in place of relu",
        f"a number in mul at {at} changes, and is now an argument of its kernel",
        f"mul at {at} gets float32[3], float32[1] in place of float32[2], float32[1]",
    ]


def test_reports_and_pictures_change_nothing(device):
    model, x, history = nn.Linear(2, 2), mg.ones(2), {"losses": [], "count": 0}
    scheduler = mg.optim.lr_scheduler.StepLR(optimizer := mg.optim.Adam(model.parameters()), 1)

    def step(x, given):
        (loss := F.dropout(model(x)).sum()).backward()
        optimizer.step(), scheduler.step(), model.eval()
        history["losses"].append(loss.item())
        history["count"] += 1
        given.append(x.add_(1))

    def state():
        tensors = [x, model.weight, mg.get_rng_state()]
        return [t.tolist() for t in tensors], model.weight.grad, model.training, scheduler.state_dict()

    before, given = state(), []
    mg.compile(step).explain(x, given)
    assert (state(), history, given) == (before, {"losses": [], "count": 0}, [])
    required("graphviz")
    mg.viz.graph(step, x, given)
    assert (state(), history["count"], optimizer.param_groups[0]["lr"]) == (before, 1, 1e-3)
    step(x, given)
    assert optimizer.state[model.weight]["step"].item() == 1


def test_explain_leaves_modes_orders_and_kept_tensors_sound(device):
    w, order = leaf([1.0, 2.0]), {"a": 1, "b": 2}
    squares = functools.cache(lambda: w * w)

    def step():
        order["a"] = order.pop("a")
        total = squares().sum()
        mg.set_grad_enabled(False)
        return total

    mg.compile(step).explain()
    squares().sum().backward()
    assert (list(order), w.grad.tolist()) == (["a", "b"], [2, 4])


@ON_XPU
def test_a_checkpoint_around_a_compiled_block_keeps_nothing_from_the_first_call_on(device):
    w, log = leaf([1.0, 2.0]), []
    for block in (lambda x: (x * w).sin().exp(), lambda x: log.append(0) or (x * w).sin().exp()):
        compiled = mg.compile(block)
        for _ in range(3):
            y = checkpoint(compiled, x := leaf([0.5, 0.25]))
            assert y.grad_fn.wrapper is not None and not y.grad_fn.saved_outputs
            assert_close(mg.autograd.grad(y.sum(), x)[0], mg.autograd.grad(block(x).sum(), x)[0])


@ON_XPU
def test_a_write_just_after_the_guards_were_asked_is_not_missed(device, monkeypatch):
    """It stands for that of another thread."""
    settings = {"shift": 1, "sizes": (1, 2)}
    compiled, x = mg.compile(lambda x: x + settings["shift"] * len(settings["sizes"])), mg.zeros(1)
    for _ in range(4):
        compiled(x)
    settings["sizes"] = tuple(range(1, 3))  # equal, so that the guards are asked and hold
    with monkeypatch.context() as patch:
        objects = GuardSet._objects

        def write_then_list(self):
            if self._seen is None:
                settings["shift"] = 2
            return objects(self)

        patch.setattr(GuardSet, "_objects", write_then_list)
        compiled(x)
    assert (settings["shift"], compiled(x).item()) == (2, 4)
