"""Programs with awkward Python state, run eagerly and compiled. Each yields what a user would observe."""

import collections
import copy
import dataclasses
import gc
import sys
import tracemalloc

import pytest
from helpers import NOT_ON_XPU

import minigrad as mg
from minigrad import nn
from minigrad.models import Transformer, TransformerConfig
from minigrad.training import recipe


def parameter(*values):
    return nn.Parameter(mg.tensor(values, mg.float32))


def gradient_held_elsewhere(wrap):
    w, flat = parameter(1, 2), mg.zeros(4)
    w.grad = flat[1:3]

    @wrap
    def step():
        (w * w).sum().backward()
        w.data -= 0.25 * flat[1:3]
        flat.mul_(0.5)

    for _ in range(3):
        yield step(), w, flat


def gradient_as_argument_and_shared(wrap):
    a, b = parameter(1), parameter(2)
    a.grad = b.grad = mg.zeros(1)
    step = wrap(lambda g: (a + 2 * b).sum().backward() or g.mul_(2) + a.grad)
    for _ in range(3):
        yield step(a.grad), b.grad


def gradient_zeroed_in_place_or_assigned(wrap):
    w, v, buffer = parameter(1), parameter(1), mg.zeros(1)
    optimizer, w.grad = mg.optim.SGD([w], lr=0.25), mg.ones(1)
    held = w.grad

    @wrap
    def step():
        optimizer.zero_grad(set_to_none=False)
        v.grad = buffer
        (w * w * v).sum().backward()
        optimizer.step()

    for _ in range(3):
        yield step(), held, buffer, v.grad is buffer


def gradient_returned(wrap):
    @wrap
    def function(x):
        (x * x * (2 if isinstance(x, nn.Parameter) else 1)).sum().backward()
        return x.grad

    for x in (parameter(1), mg.ones(1, requires_grad=True)):
        yield [function(x) for _ in range(3)]


def buffer_that_is_a_view(wrap):
    module = nn.Module()
    module.register_buffer("table", mg.arange(2.0)[None])
    read = wrap(lambda: module.table + 1)
    yield read(), read()
    module.half().float().load_state_dict({"table": mg.full((1, 2), 9.0)})
    yield read()


def attributes_read_outside_forward(wrap):
    module = nn.Module()
    module.scale, module.shifts, module.mask = 1.0, [0.0], mg.ones(1)

    @wrap
    def function(k):
        module.k = k
        return module.mask * module.scale + module.shifts[0]

    changes = [("scale", 5.0), ("mask", mg.tensor([3.0])), ("scale", 1.0)]
    for name, value in changes:
        yield [(function(k), module.k) for k in (2, 2, 3, 2)]
        setattr(module, name, value)
    module.shifts[0] = 7.0
    yield function(2)


def learning_rate_read_and_set_inside(wrap):
    w = parameter(1)
    optimizer = mg.optim.SGD([w], lr=1.0)
    group = optimizer.param_groups[0]

    @wrap
    def step():
        lr = group["lr"]
        group["lr"] = lr / 2
        w.sum().backward()
        optimizer.step()
        group["lr"] = lr
        return w * lr

    for lr in (1.0, 1.0, 0.5, 0.0, 1.0):
        group["lr"] = lr
        yield step(), group["lr"]


def optimizer_state_edited(wrap):
    w = parameter(1)
    optimizer = mg.optim.SGD([w], lr=1.0, momentum=0.5)
    step = wrap(lambda x: (w * x).sum().backward() or optimizer.step() or optimizer.zero_grad())
    edits = [
        lambda: optimizer.state[w].clear(),
        lambda: optimizer.state.clear(),
        lambda: optimizer.state[w].update(momentum_buffer=mg.zeros(1)),
        lambda: optimizer.param_groups.__setitem__(0, {**optimizer.param_groups[0], "lr": 2.0}),
        lambda: None,
    ]
    for edit in edits:
        yield [step(mg.ones(n)) or w.clone() for n in (1, 1, 2, 2)]
        edit()


def data_assigned_inside(wrap):
    a, b, base = parameter(1), parameter(10), mg.zeros(2)
    first = a.data

    @wrap
    def step(view):
        a.data, b.data, view.data = b.data, a.data + 1, view + 1
        return a.data - first

    for _ in range(4):
        yield step(base[:1]), a, b, first, base


def strides_decide_aliasing(wrap):
    bump = wrap(lambda x: x.contiguous().add_(1).sum() + x.reshape(-1).add_(1).sum())
    x = mg.zeros(2, 2)
    for given in (x.T, x, x.T):
        yield bump(given), x
    yield wrap(lambda x: x.T.view(-1))(mg.arange(4).view(2, 2).T)


def written_through_a_tensor_index(wrap):
    x = mg.zeros(3, 2)
    write = wrap(lambda i: x[i].add_(1).sum() + x[:, i - 1][2].fill_(7))
    for i in (0, 2, 1):
        yield write(mg.tensor(i)), x
    assert x.tolist() == [[1, 1], [1, 1], [7, 7]]


def model_and_optimizer_made_inside(wrap):
    @wrap
    def adapt(x):
        layer = nn.Linear(2, 1)
        optimizer = mg.optim.SGD(layer.parameters(), lr=0.125, momentum=0.5)
        for _ in range(3):
            layer(x).sum().backward()
            optimizer.step()
        return layer.weight.detach()

    for _ in range(3):
        yield adapt(mg.ones(2))


def containers(wrap):
    @dataclasses.dataclass(eq=False)
    class Box:
        x: mg.Tensor

        def __post_init__(self):
            self.twice = self.x * 2

    function, box = wrap(lambda box: collections.defaultdict(list, box=Box(box.twice + box.x))), Box(mg.ones(1))
    for value in (2.0, 3.0, 4.0):
        result, box.x = function(box), mg.tensor([value])
        yield result["box"].twice, result["absent"]


def long_chain_of_views(wrap):
    def shorten(x):
        for _ in range(1200):
            x = x[1:]
        return x * 2

    yield wrap(shorten)(mg.arange(1202))


def module_inside_a_module(wrap):
    parent = nn.Sequential(wrap(nn.Sequential(nn.Linear(1, 1), nn.Dropout())))
    yield list(parent.state_dict()), [parent.eval()(mg.ones(1)) for _ in range(3)], parent[0].training
    twin = copy.deepcopy(parent)
    for p in twin.parameters():
        nn.init.ones_(p)
    yield twin(mg.ones(1)), parent(mg.ones(1))
    dropout = wrap(nn.Dropout())
    dropout.p = 0.0
    yield dropout(mg.ones(9))


def plain(observed):
    if isinstance(observed, (list, tuple)):
        return [*map(plain, observed)]
    return observed.tolist() if isinstance(observed, mg.Tensor) else observed


@pytest.mark.parametrize(
    "scenario",
    [
        gradient_held_elsewhere,
        gradient_as_argument_and_shared,
        gradient_zeroed_in_place_or_assigned,
        gradient_returned,
        buffer_that_is_a_view,
        attributes_read_outside_forward,
        learning_rate_read_and_set_inside,
        optimizer_state_edited,
        data_assigned_inside,
        strides_decide_aliasing,
        written_through_a_tensor_index,
        model_and_optimizer_made_inside,
        containers,
        long_chain_of_views,
        module_inside_a_module,
    ],
)
def test_compiled_equals_eager(device, scenario):
    def observe(wrap):
        mg.manual_seed(0)
        return [*map(plain, scenario(wrap))]

    assert observe(mg.compile) == observe(lambda function: function)


def test_tape_through_written_arguments_and_gradients_is_not_lost():
    w, buffer = parameter(2), mg.zeros(2)
    mg.compile(lambda view: view.copy_(w * 3))(buffer[:1])
    mg.compile(lambda: (w * w).sum().backward(create_graph=True))()
    for carrier, slope in ((buffer, 4), (w.grad, 3)):
        assert mg.autograd.grad(carrier.sum() + w.sum(), w)[0].sum().item() == slope


def test_recompiling_is_bounded():
    module, cache = nn.Module(), mg.zeros(2, 2)
    toggled, on_a_view = mg.compile(lambda: cache * module.n), mg.compile(lambda row: row.add_(1) + cache.sum())
    for i in range(6):
        module.n = i % 2
        toggled(), on_a_view(cache[0])
    assert (toggled.compilations, on_a_view.compilations, cache[0, 0].item()) == (2, 1, 6)


@NOT_ON_XPU
@pytest.mark.slow
def test_memory_is_flat_over_two_thousand_steps(device):
    model = Transformer(TransformerConfig(vocabulary=5, layers=1, width=8, heads=2, hidden=8, context=4, dropout=0.1))
    optimizer, ids = recipe.make_optimizer(model, 1e-3), mg.randint(5, (2, 4))
    step = mg.compile(recipe.make_step(model, optimizer, half=False))

    def bytes_after(steps):
        for i in range(steps):
            optimizer.param_groups[0]["lr"] = 1e-3 / (i + 1)
            step(ids, ids).item()
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # it keeps up to 4,096 stray names
        on_gpu = device.xp.get_default_memory_pool().used_bytes() if device == "cuda" else 0
        return tracemalloc.get_traced_memory()[0] + on_gpu

    bytes_after(3)
    tracemalloc.start()
    try:
        early = bytes_after(20)
        assert bytes_after(2000) - early < 8 * 2000  # less than a pointer a step
    finally:
        tracemalloc.stop()
