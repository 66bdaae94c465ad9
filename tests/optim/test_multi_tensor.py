"""An eager step, clipping and GradScaler work on all their tensors at once and in place. Only the speed may show it."""

import copy
import gc
import math
import sys
import threading
import tracemalloc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, required
from processes import finish, start

import minigrad as mg
from minigrad.devices.common.tables import Column
from minigrad.devices.kernels import multi_tensor
from minigrad.nn.utils import clip_grad_norm_, clip_grad_value_

pytestmark = NOT_ON_XPU
slow = pytest.mark.slow
SHAPES = [(), (0,), (3,), (1030,), (7, 300)] * 4 + [(100, 301)]  # enough for the CPU to compile at the first step
OPTIMIZERS = [
    ("AdamW", {}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "betas": (0.0, 0.9)}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "alpha": 0.9}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
]


def numbers(seed, shapes):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(np.float32) for shape in shapes]


def weights(shapes=SHAPES, dtype=None, lib=mg):
    return [lib.nn.Parameter(lib.tensor(x, dtype=dtype)) for x in numbers(0, shapes)]


def give_gradients(params, step=0, lib=mg):
    for p, x in zip(params, numbers(step + 1, [tuple(p.shape) for p in params]), strict=True):
        p.grad = lib.tensor(x).to(p)


def snapshot(x):
    """A copy that shares the array of `x`, until one of the two is written."""
    return mg.empty(x.shape, dtype=x.dtype).copy_(x.detach())


def flat(tensors):
    return np.concatenate([np.ravel(x.tolist()) for x in tensors])


def everything(optimizer):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    return flat([x for p in params for x in (p, *optimizer.state.get(p, {}).values())])


def one_by_one(optimizer):
    """The same optimizer with an `update` of the user's, which is called for each parameter."""
    update = optimizer.update
    optimizer.update = lambda *args: update(*args)
    return optimizer


def launches(function):
    with mg.profile() as profile:
        function()
    return {name: row.launches for name, row in profile.kernels.items()}


def calls(function):
    """How often each Python function is called."""
    counted = Counter()
    sys.setprofile(lambda frame, event, _: counted.update([frame.f_code.co_name] * (event == "call")))
    try:
        function()
    finally:
        sys.setprofile(None)
    return counted


def addresses(tensors):
    return [x.device.backend().address(x._cell.value.data) for x in tensors if x.numel()]


# The numbers


@slow
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_pytorchs_numbers_while_settings_and_gradients_change(device, name, options):
    def run(lib):
        params = weights(lib=lib)
        optimizer = getattr(lib.optim, name)([{"params": params[:17]}, {"params": params[17:], "lr": 0.02}], **options)
        for step in range(5):
            give_gradients(params, step, lib)
            params[step].grad = None
            lib.nn.utils.clip_grad_norm_(params, 50.0 + step)
            optimizer.step()
            for group in optimizer.param_groups:
                group.update(
                    {key: 0.9 * group[key] for key in ("lr", "weight_decay", "eps", "momentum") if key in group}
                )
        return flat(params)

    np.testing.assert_allclose(run(mg), run(required("torch")), rtol=2e-5, atol=2e-6)


@slow
@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [(*each, mg.float32) for each in OPTIMIZERS] + [("AdamW", {}, x) for x in (mg.bfloat16, mg.float16, mg.float64)],
)
def test_the_same_bits_as_one_by_one(device, name, options, dtype):
    found = []
    for wrap in (lambda optimizer: optimizer, one_by_one):
        optimizer = wrap(getattr(mg.optim, name)(params := weights(dtype=dtype), lr=0.01, **options))
        for step in range(12):
            give_gradients(params, step)
            optimizer.step()
            if step == 5 and name == "AdamW":
                optimizer.param_groups[0]["betas"] = (0.85, 0.99)
        found.append(everything(optimizer))
        assert any("multi-tensor" in row for row in launches(optimizer.step)) == (wrap is not one_by_one)
    np.testing.assert_array_equal(*found)


@slow
@pytest.mark.parametrize("order", [1.0, 2.0, 3.0, math.inf])
@pytest.mark.parametrize("kinds", [[mg.float32], [mg.bfloat16, mg.float32], [mg.float64]])
def test_clipping_by_norm(device, order, kinds):
    params = [mg.nn.Parameter(p.detach().to(kinds[i % len(kinds)])) for i, p in enumerate(weights())]
    give_gradients(params)
    params[4].grad = snapshot(params[4].grad.T.contiguous().T)  # stored column by column
    before = flat(p.grad for p in params)
    expected = np.linalg.norm(before, order)
    assert_close(clip_grad_norm_(params, 0.5, order), expected)
    np.testing.assert_allclose(flat(p.grad for p in params), before * 0.5 / expected, rtol=4e-3 if kinds[1:] else 1e-5)
    for bad in (math.inf, math.nan):
        for place in (0, -1):  # in a whole row, and in what is left over
            give_gradients(params)
            params[3].grad[place] = bad
            np.testing.assert_equal(clip_grad_norm_(params, 1.0, order).item(), bad)


@slow
def test_clipping_by_value_and_zeroing(device):
    optimizer = mg.optim.SGD(params := weights())
    for limit in (0.5, 1, mg.tensor(0.25)):
        give_gradients(params)
        expected = flat(p.grad for p in params).clip(-float(limit), float(limit))
        assert launches(lambda: clip_grad_value_(params, limit))["clip_gradient (multi-tensor)"] == 1  # noqa: B023
        np.testing.assert_array_equal(flat(p.grad for p in params), expected)
    gradient, copied = params[-1].grad, snapshot(params[-1].grad)
    assert launches(lambda: optimizer.zero_grad(set_to_none=False)) == {"zero_gradient (multi-tensor)": 1}
    assert params[-1].grad is gradient and not flat(p.grad for p in params).any() and copied.all()


@slow
def test_the_scaler(device):
    def run(lib, device):
        optimizer = lib.optim.AdamW(params := weights(SHAPES[2:], lib=lib))
        scaler, scales = lib.amp.GradScaler(device, 4.0, growth_interval=2), []
        for step in range(6):
            scaler.scale(lib.tensor(1.0))
            give_gradients(params, step, lib)
            if step in (0, 3):
                params[1].grad[-step] = math.inf if step else math.nan
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return [*flat(params), *flat(p.grad for p in params), *scales], lambda: scaler.step(optimizer)

    (ours, step), (theirs, _) = run(mg, device), run(required("torch"), "cpu")
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)
    assert sum(launches(step).values()) <= 12


@slow
def test_gradients_add_up_over_micro_batches(device, mode):
    def run(lib, wrap):
        params = weights(lib=lib)
        optimizer, kept = lib.optim.SGD(params, lr=0.01), []
        loss = wrap(lambda scale: sum((p * p).sum() for p in params[1:]) * scale + (params[3] + params[8]).sum())
        for step in range(3):
            for scale in (1.0, -0.5, 0.25):
                loss(lib.tensor(scale)).backward()
                kept.append(params[3].grad.detach())  # which follows until zero_grad lets go of it
                params[4].grad = None
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(step))
        assert params[0].grad is None
        return flat(params + kept)

    np.testing.assert_allclose(run(mg, mode), run(required("torch"), lambda f: f), rtol=2e-5, atol=2e-6)


# What the user cannot tell


@slow
def test_a_compiled_models_tape_and_gradients_outlive_a_step(device):
    def run(wrap):
        mg.manual_seed(0)
        model = mg.nn.Sequential(*(mg.nn.Linear(64, 64) for _ in range(9)))
        model[1].weight = model[0].weight
        forward, x, found = wrap(model), mg.randn(4, 64), []
        optimizer = mg.optim.SGD(params := [*model.parameters()], lr=0.5)
        for _ in range(4):
            early = forward(x).square().sum()
            forward(x).sum().backward()
            kept = snapshot(params[2].grad), snapshot(params[3]), params[4].grad
            clip_grad_norm_(params, 1.0), optimizer.step(), optimizer.zero_grad()
            found += [*kept, *mg.autograd.grad(early, params[:2])]
        return flat(found)

    np.testing.assert_allclose(run(mg.compile), run(lambda model: model), rtol=1e-3, atol=1e-4)


def test_what_holds_an_old_value_keeps_it_and_what_shares_memory_follows(device):
    optimizer = mg.optim.SGD(params := weights(), lr=1.0)
    give_gradients(params)
    a, b, c, d, e = (params[i] for i in (3, 4, 8, 9, 13))
    old, gradients = {p: np.array(p.tolist()) for p in params}, flat(p.grad for p in params)
    x = mg.ones(1030, requires_grad=True)
    taped, copied, copied_view = (a * x).sum(), snapshot(b), snapshot(d.T)
    view, detached, tied = c[5:], e.detach(), mg.nn.Parameter(params[14].detach()[1])
    assert launches(optimizer.step)["SGD (multi-tensor)"] == 1
    for got, wanted in (mg.autograd.grad(taped, x)[0], old[a]), (copied, old[b]), (copied_view, old[d].T):
        assert got.tolist() == wanted.tolist()
    assert (view.tolist(), detached.tolist(), tied.tolist()) == (c.tolist()[5:], e.tolist(), params[14].tolist()[1])
    np.testing.assert_allclose(flat(params), flat(old.values()) - gradients, atol=1e-6)
    np.testing.assert_array_equal(flat(p.grad for p in params), gradients)


@slow
@pytest.mark.parametrize(
    "tie",
    [
        "a.data = b.data",
        "a.data = snapshot(b)",
        "a.data = snapshot(mg.randn(1031)[1:])",
        "a.data = params[4].data.view(-1)[1:1031]",
        "a.grad = a.detach()",
        "a.grad = b.grad",
        "a.grad = snapshot(b)",
        "a.grad = snapshot(b.grad)",
        "a.grad = snapshot(mg.ones(()).expand(1030))",
        "mg.nn.utils.vector_to_parameters(mg.ones(2060), [a, b])",
    ],
)
def test_tensors_that_share_memory(device, tie):
    def run():
        mg.manual_seed(0)
        optimizer = mg.optim.SGD(params := weights(), lr=0.5, momentum=0.9, nesterov=True)
        for step in range(2):
            give_gradients(params, step)
            exec(tie, globals(), {"a": params[3], "b": params[8], "params": params})
            clip_grad_value_(params, 0.5)
            optimizer.step()
        return [*everything(optimizer), *flat(p.grad for p in params)]

    with mg.disable_kernels():
        expected = run()
    assert run() == expected


@pytest.mark.devices("cpu")
def test_arrays_follow_a_step(device):
    optimizer = mg.optim.SGD(params := weights(), lr=1.0)
    give_gradients(params)
    shared, expected = params[3].detach().numpy(), (params[3] - params[3].grad).tolist()
    optimizer.step()
    assert shared.tolist() == params[3].tolist() == expected
    del shared
    optimizer.step()
    assert launches(optimizer.step) == {"SGD (multi-tensor)": 1}


@slow
def test_groups_of_several_dtypes_and_devices_and_a_move(device):
    def run(wrap):
        params = [*weights(), *weights(dtype=mg.bfloat16), *(mg.nn.Parameter(p.detach().cpu()) for p in weights())]
        optimizer = wrap(mg.optim.AdamW([{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0}]))
        for step in range(4):
            give_gradients(params, step)
            optimizer.step()
            params[-1].data, params[24].data = params[-1].data.double(), params[24].data * 2
        return everything(optimizer)

    np.testing.assert_array_equal(run(lambda optimizer: optimizer), run(one_by_one))


@slow
@pytest.mark.parametrize("way", ["load_state_dict", "deepcopy"])
def test_a_copy_goes_on_as_the_original_does(device, way):
    first = mg.optim.AdamW(params := weights())
    give_gradients(params)
    first.step()
    if way == "load_state_dict":
        (second := mg.optim.AdamW([mg.nn.Parameter(snapshot(p)) for p in params])).load_state_dict(first.state_dict())
    else:
        second = copy.deepcopy(first)
    saved = everything(second)
    for optimizer in first, second:
        np.testing.assert_array_equal(everything(optimizer), saved)
        give_gradients(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
    np.testing.assert_array_equal(everything(first), everything(second))


@slow
def test_code_of_the_users_still_runs(device, monkeypatch, registries):
    seen, params = Counter(), weights()
    give_gradients(params)

    class Own(mg.optim.RMSprop):
        def update(self, *args):
            seen["update"] += 1
            return super().update(*args)

    Own(params).step()
    (optimizer := mg.optim.RMSprop(params)).step()
    with monkeypatch.context() as patch:
        sqrt = mg.Tensor.sqrt
        patch.setattr(mg.Tensor, "sqrt", lambda x: seen.update(["method"]) or sqrt(x))
        optimizer.step()
    mg.register_kernel("sqrt", device, lambda x: seen.update(["kernel"]) or device.xp.sqrt(x))
    optimizer.step()
    assert seen == dict.fromkeys(["update", "method", "kernel"], len(params))


def test_a_state_that_does_not_fit_is_an_error(device):
    optimizer = mg.optim.SGD(params := weights(), momentum=0.9)
    give_gradients(params)
    optimizer.state[params[-1]].update(momentum_buffer=mg.zeros(7), step=mg.zeros(()))
    with pytest.raises(ValueError, match="broadcast"):
        optimizer.step()


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_before_the_launch_changes_nothing(device, monkeypatch, error):
    optimizer = mg.optim.SGD(params := weights())
    give_gradients(params)
    before, _held = everything(optimizer), [*map(snapshot, params)]
    empty, room = type(device).empty, iter(range(3))

    def fail(*args):
        if next(room, None) is None:
            raise error
        return empty(*args)

    monkeypatch.setattr(type(device), "empty", fail)
    with pytest.raises(error):
        optimizer.step()
    np.testing.assert_array_equal(everything(optimizer), before)


@slow
def test_threads_lose_no_step(device):
    params = [mg.nn.Parameter(mg.zeros(5000)) for _ in range(16)]
    for p in params:
        p.grad = mg.ones(5000)
    optimizers = [mg.optim.SGD(params, lr=1.0) for _ in range(3)]
    workers = [threading.Thread(target=lambda x=x: [x.step() for _ in range(100)]) for x in optimizers]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert set(flat(params)) == {-300}


@pytest.mark.parametrize("compiles", [False, True])
def test_a_thread_that_reads_just_before_the_launch_waits_for_it(device, compiles, monkeypatch):
    model, x = mg.nn.Sequential(*(mg.nn.Linear(8, 8) for _ in range(8))), mg.ones(2, 8)
    params, forward = [*model.parameters()], mg.compile(model) if compiles else model
    optimizer, taken, launch = mg.optim.SGD(params, lr=1.0), [], multi_tensor._launch

    def launch_after_a_read(*args):
        read = pool.submit(lambda: taken.extend(map(snapshot, params)))
        wait([read], 0.03)  # in which it would finish, if nothing held it back
        launch(*args)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(mg.ones, 1).result()
        forward(x).sum().backward()
        before, gradients = flat(params), flat([p.grad for p in params])
        monkeypatch.setattr(multi_tensor, "_launch", launch_after_a_read)
        optimizer.step()
    np.testing.assert_array_equal(flat(taken), flat(params))
    np.testing.assert_allclose(flat(params), before - gradients, atol=1e-6)
    assert_close(forward(x), model(x))


def test_a_thread_that_comes_and_goes_after_the_claim_keeps_what_it_took(device, monkeypatch):
    optimizer, taken, claim = mg.optim.SGD(params := weights(), lr=1.0), [], multi_tensor.claim_unseen

    def claim_and_let_a_thread_read(cells):
        seen = claim(cells)
        if len(cells) > 1:  # and not the learning rate
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: taken.extend(map(snapshot, params))).result()
        return seen

    give_gradients(params)
    optimizer.step()
    before = flat(params)
    monkeypatch.setattr(multi_tensor, "claim_unseen", claim_and_let_a_thread_read)
    optimizer.step()
    np.testing.assert_array_equal(flat(taken), before)
    assert (flat(params) != before).any()


def test_beside_another_thread_tensors_move_once_and_old_values_stay(device):
    (optimizer, twin), held = (mg.optim.AdamW(weights()) for _ in range(2)), []
    params, places = optimizer.param_groups[0]["params"], []
    for step in range(3):
        give_gradients(twin.param_groups[0]["params"], step), twin.step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(mg.ones, 1).result()
        for step in range(3):
            held.append((params[3]._cell.value, params[3].tolist()))  # as a tape holds it
            give_gradients(params, step), optimizer.step()
            places.append(addresses([x for p in params for x in (p, *optimizer.state[p].values())]))
    assert places[0] == places[1] == places[2]
    assert all(mg.Tensor._of(value, None).tolist() == then for value, then in held)
    np.testing.assert_array_equal(everything(optimizer), everything(twin))


def test_a_thread_that_uses_no_tensor_costs_no_copy(device):
    optimizer = mg.optim.SGD(params := weights())
    give_gradients(params)
    optimizer.step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        before = addresses(params)
        optimizer.step()
        assert addresses(params) == before


# The cost


@slow
@pytest.mark.parametrize("compiles", [False, True])
def test_the_loop_copies_nothing(device, compiles):
    model = mg.nn.Sequential(*(mg.nn.Linear(64, 64) for _ in range(9)))
    params, x = [*model.parameters()], mg.randn(4, 64)
    forward, optimizer, places = mg.compile(model) if compiles else model, mg.optim.AdamW(params), []

    def step(addresses=addresses):
        (loss := forward(x).sum()).backward()
        gradients = addresses(p.grad for p in params)
        clip_grad_norm_(params, 1.0)
        optimizer.step()
        assert addresses(p.grad for p in params) == gradients
        places.append(addresses(x for p in params for x in (p, *optimizer.state[p].values())))
        optimizer.zero_grad()
        return loss

    for _ in range(4):
        step()
    assert places[-1] == places[-2] == places[-3]
    counted = calls(lambda: step(addresses=lambda tensors: None))
    assert not compiles or sum(counted.values()) < 1000
    assert counted["copy"] + counted["assign"] <= 6  # the input, the output and its gradient
    assert sum(count for name, count in launches(step).items() if "multi" in name or "norm" in name) == 4


@slow
def test_nothing_is_built_again_for_other_settings_or_parameters(device):
    optimizer = mg.optim.AdamW(params := weights())

    def step(i):
        give_gradients(params, i)
        params[i].grad = params[2 * i].grad = None
        optimizer.param_groups[0].update(lr=0.1 / i, betas=(0.9 / i, 0.99 / i), eps=1e-8 * i, weight_decay=0.1 * i)
        clip_grad_norm_(params, float(i))
        optimizer.step()

    step(1)
    assert not calls(lambda: [*map(step, range(2, 8))])["schedule"]


def test_a_schedule_reuses_the_tables_and_leaves_old_rates_alone(device):
    optimizer = mg.optim.SGD(params := weights(), lr=0.5)
    group = optimizer.param_groups[0]
    give_gradients(params)
    old, expected = snapshot(group.rate(params[0])), flat(params) - 3 * flat(p.grad for p in params)
    for group["lr"], new_tables in (1.0, 1), (2.0, 0):
        assert calls(optimizer.step)["prepare"] == 2 * new_tables  # the kernels' and the backend's
    assert old.item() == 0.5
    np.testing.assert_allclose(flat(params), expected, atol=1e-5)


@slow
def test_a_thousand_parameters_take_a_few_calls_each_and_no_more_launches(device):
    optimizer = mg.optim.AdamW(params := weights([(40 + i,) for i in range(1000)]))
    give_gradients(params)

    def step():
        clip_grad_norm_(params, 1.0)
        optimizer.step()

    step()
    assert sum(calls(step).values()) < 15 * len(params)
    assert sum(launches(step).values()) <= 8


@pytest.mark.parametrize("bad", [1.0, -math.inf, math.nan])
def test_unscaling_many_small_gradients_takes_a_few_launches(device, bad):
    optimizer = mg.optim.SGD(params := weights([(3,)] * 40), lr=1.0)
    scaler, before = mg.amp.GradScaler(device.type), flat(params)
    scaler.scale(mg.cat(params).sum()).backward()
    params[20].grad[1] = bad
    assert sum(launches(lambda: scaler.unscale_(optimizer)).values()) < 15
    scaler.step(optimizer)
    assert (flat(params) != before).any() == (bad == 1)


@slow
@pytest.mark.devices("cpu")
def test_a_step_allocates_little_and_keeps_nothing_alive(device):
    optimizer = mg.optim.AdamW(params := weights([(1 << 16,)] * 16))
    give_gradients(params)
    clip_grad_norm_(params, 1.0), optimizer.step()
    tracemalloc.start()
    clip_grad_norm_(params, 1.0), optimizer.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < params[0].nbytes
    tensors = params[0], params[0].grad, optimizer.state[params[0]]["exp_avg"]
    gone = [weakref.ref(x) for x in (optimizer, *(x._cell.value.data for x in tensors))]
    del optimizer, params, tensors
    gc.collect()
    assert [x() for x in gone] == [None] * 4


TOY = """
import sys, minigrad as mg
mg.manual_seed(0)
model = mg.nn.Sequential(mg.nn.Linear(3, 5), mg.nn.Tanh(), mg.nn.Linear(5, 1))
optimizer, x = mg.optim.AdamW(model.parameters()), mg.randn(8, 3)
def train(steps):
    for _ in range(steps):
        model(x).square().mean().backward()
        mg.nn.utils.clip_grad_norm_(model.parameters(), 0.01), optimizer.step(), optimizer.zero_grad()
def has_compiled():
    return "minigrad.compiler.schedule" in sys.modules
"""


@slow
@pytest.mark.devices("cpu")
def test_a_toy_compiles_only_in_a_long_run_and_resumes_with_the_same_bits(device, tmp_path):
    saved, steps = str(tmp_path / "saved"), multi_tensor.PATIENCE // 4 + 10
    first = f"""
train(30); assert not has_compiled()
train({steps} - 30); assert has_compiled()
mg.save((model.state_dict(), optimizer.state_dict()), {saved!r})
train(30); mg.save(model.state_dict(), {saved!r} + "2")
"""
    second = f"""
weights, state = mg.load({saved!r}); model.load_state_dict(weights); optimizer.load_state_dict(state)
train(30); assert not has_compiled()
assert all(mg.equal(x, model.state_dict()[name]) for name, x in mg.load({saved!r} + "2").items())
"""
    assert [finish(start(TOY + code, tmp_path)) for code in (first, second)] == ["", ""]


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad"])
def test_a_group_may_hold_other_optimizers_keys(name):
    def stepped(**extra):
        give_gradients(params := weights([(3,)]))
        getattr(mg.optim, name)([{"params": params, **extra}], lr=0.1).step()
        return flat(params).tolist()

    other = {"alpha": "low"} if name == "AdamW" else {"betas": None}
    assert stepped(**other) == stepped()


@slow
@pytest.mark.parametrize("transposed", ["weight", "gradient"])
def test_a_small_model_with_transposes_rounds_alike_before_and_after_it_earns_kernels(transposed, monkeypatch):
    def trained(patience):
        monkeypatch.setattr(multi_tensor, "PATIENCE", patience)
        mg.manual_seed(0)
        w, x = mg.nn.Parameter(mg.randn(40, 24).t() if transposed == "weight" else mg.randn(24, 40)), mg.randn(5, 40)
        optimizer = mg.optim.SGD([w], lr=1.0)
        for _ in range(300):
            optimizer.zero_grad(set_to_none=transposed == "weight")
            penalty = w.square().sum().sqrt() if transposed == "weight" else 0
            ((x @ w.t()).tanh().square().mean() + penalty).backward()
            clip_grad_norm_([w], 0.001)
            optimizer.step()
        return w.tolist()

    assert trained(0) == trained(math.inf)


def test_a_profile_sees_gradients_added_in_one_launch():
    params = weights([(3,)] * 20)
    for _ in range(2):
        loss = mg.cat(params).sum()
        with mg.profile() as profile:
            loss.backward()
    assert "add" not in profile.kernels and profile.kernels["accumulate (multi-tensor)"].launches == 1
    assert flat(p.grad for p in params).tolist() == [2] * 60


def test_new_arrays_share_the_tables_of_old_ones_only_if_they_lie_alike(device):
    memory = device.xp.zeros(64, np.float32)
    old = Column.of([memory[:8], memory[32:]], device)
    assert Column.of([memory[:8], memory[32:]], device) is old
    for first in (memory[:4], memory[4:12], memory[:8].reshape(2, 4), memory[:4].view(np.float16)):
        assert Column.of([first, memory[32:]], device) is not old
