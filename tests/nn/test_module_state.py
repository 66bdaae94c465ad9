"""How a subclass of Module can step into saving, loading and moving. The scripts run in PyTorch too."""

import io

import pytest
from helpers import required

import minigrad as mg
from minigrad import nn


def plain(state):
    return {key: x.tolist() if hasattr(x, "tolist") else x for key, x in state.items()}


def nested(lib, child):
    return lib.nn.Sequential(lib.nn.Identity(), lib.nn.Sequential(child))


def extra_state(lib, wrap):
    class Counting(lib.nn.Module):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    old, new = Counting(), Counting()
    old.calls = 7
    nested(lib, wrap(new)).load_state_dict(state := nested(lib, wrap(old)).state_dict())
    lacking = nested(lib, new).load_state_dict({"1.0.other": 1}, strict=False)
    return plain(state), new.calls, tuple(lacking)


def own_entries(lib, wrap):
    class Packed(lib.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale, self.w = scale, lib.nn.Parameter(lib.full((1,), scale))

        def state_dict(self, *args, **kwargs):
            state = super().state_dict(*args, **kwargs)
            state[kwargs["prefix"] + "note"] = "packed"
            return state

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "scale"] = lib.tensor(self.scale)

        def _load_from_state_dict(self, state, prefix, *rest):
            self.scale, self.note = state.pop(prefix + "scale").item(), state.pop(prefix + "note")
            super()._load_from_state_dict(state, prefix, *rest)
            self.twice = 2 * self.w.item()

    nested(lib, wrap(new := Packed(1.0))).load_state_dict(state := nested(lib, wrap(Packed(3.0))).state_dict())
    return plain(state), new.scale, new.note, new.twice


def versions(lib, wrap):
    seen = []

    class Old(lib.nn.Module):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            seen.append(metadata.get("version"))

    class New(Old):
        _version = 2

    for kind in (Old, New):
        lib.save(nested(lib, wrap(kind())).state_dict(), file := io.BytesIO())
        nested(lib, wrap(New())).load_state_dict(lib.load(io.BytesIO(file.getvalue())))
    nested(lib, wrap(New())).load_state_dict({})
    return seen


def hooks(lib, wrap):
    calls, child = [], lib.nn.BatchNorm1d(1, affine=False)
    model = nested(lib, wrap(child))
    model.register_buffer("top", lib.zeros(()))
    for name, module in (("model", model), ("child", child)):
        module.register_state_dict_pre_hook(lambda m, prefix, keep: calls.append(("save", prefix)))
        module.register_load_state_dict_pre_hook(lambda m, state, *rest: calls.append(("load", len(state))))
        module.register_load_state_dict_post_hook(lambda m, keys, name=name: calls.append(("loaded", name)))
    child.register_state_dict_post_hook(lambda m, state, prefix, metadata: state.__delitem__(prefix + "running_var"))
    with model.register_load_state_dict_post_hook(lambda m, keys: keys.missing_keys.clear()):
        model.load_state_dict(model.state_dict())
    return calls, model.load_state_dict(model.state_dict(), strict=False).missing_keys


def moving(lib, wrap):
    class Cached(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = lib.ones(1)
            self.register_buffer("exact", lib.ones(1))
            self.register_buffer("mask", mask)

        def _apply(self, fn):
            exact = self._buffers["exact"]
            super()._apply(fn)
            self.table, self._buffers["exact"] = fn(self.table), exact
            return self

        def to(self, device):
            raise NotImplementedError

    mask = lib.ones(1)
    nested(lib, wrap(child := Cached().float())).double()
    return [x.dtype == lib.float64 for x in (child.table, child.exact, child.mask, mask)]


def tables(lib, wrap):
    layer = lib.nn.Linear(1, 1, bias=False)
    model = lib.nn.Sequential(layer)
    layer._buffers["seen"] = lib.ones(1)
    model._modules["last"] = lib.nn.ReLU()
    layer._parameters["gain"] = layer._parameters.pop("weight")
    return [*model._modules], sorted(layer._parameters), [*model.state_dict()], "gain" in layer._buffers


EXPECTED = {
    extra_state: ({"1.0._extra_state": {"calls": 7}}, 7, (["1.0._extra_state"], ["1.0.other"])),
    own_entries: ({"1.0.w": [3], "1.0.scale": 3, "1.0.note": "packed"}, 3, "packed", 6),
    versions: [1, 2, None],
    hooks: (
        [("save", ""), ("save", "1.0."), ("load", 3), ("load", 2), ("loaded", "child"), ("loaded", "model")] * 2,
        ["1.0.running_var"],
    ),
    moving: [True, False, True, False],
    tables: (["0", "last"], ["bias", "gain"], ["0.gain", "0.seen"], False),
}


@pytest.mark.parametrize("script", EXPECTED)
def test_as_in_pytorch(script, mode):
    assert script(mg, mode) == EXPECTED[script]
    assert script(required("torch"), lambda module: module) == EXPECTED[script]


@pytest.mark.parametrize("assign", [False, True])
def test_a_failed_load_puts_every_tensor_back(assign):
    class Broken(nn.Linear):
        def _load_from_state_dict(self, *args):
            super()._load_from_state_dict(*args)
            self.bias.data, self.weight = self.bias * 2, nn.Parameter(self.weight * 2)
            raise KeyError("scale")

    model = nn.Sequential(nn.Linear(2, 2), Broken(2, 2))
    model(mg.ones(2)).sum().backward()
    state, before = model.state_dict(), plain(model.state_dict())
    with pytest.raises(KeyError, match="scale"):
        model.load_state_dict({key: x + 1 for key, x in state.items()}, assign=assign)
    assert plain(model.state_dict()) == before and model[0].weight.grad is not None
    model[0].bias.data.zero_()
    assert state["0.bias"].tolist() == [0, 0]


def test_a_compiled_module_loads_the_names_that_pytorch_gives_it():
    inner = nn.Linear(1, 1, bias=False)
    mg.compile(inner).load_state_dict({"_orig_mod.weight": mg.ones(1, 1)})
    assert inner.weight.item() == 1
    nn.Sequential(mg.compile(inner)).load_state_dict({"0._orig_mod.weight": mg.zeros(1, 1)})
    assert inner.weight.item() == 0


def test_a_step_replays_on_a_new_state_dict():
    model, total = nn.Linear(1, 1), mg.zeros(1)
    step = mg.compile(lambda state: total.add_(state["bias"]))
    for i in range(5):
        nn.init.constant_(model.bias, i)
        step(model.state_dict())
    assert (total.item(), step._jit.history.counts["replayed"]) == (10, 4)


def test_an_optimizer_can_bring_an_older_state_up_to_date():
    def loaded(lib):
        class Mine(lib.optim.Optimizer):
            def __setstate__(self, state):
                super().__setstate__(state)
                self.param_groups[0].setdefault("decay", 0.5)

        weights = [lib.ones(1, requires_grad=True)]
        (new := Mine(weights, {"lr": 1, "decay": 0})).load_state_dict(Mine(weights, {"lr": 2}).state_dict())
        return new.param_groups[0]["lr"], new.param_groups[0]["decay"]

    class Adam(mg.optim.Adam):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.param_groups[0].setdefault("eps", 0.5)

    state = (adam := Adam([weight := mg.ones(1, requires_grad=True)])).state_dict()
    with pytest.raises(ValueError, match="another optimizer's"):
        adam.load_state_dict(mg.optim.SGD([weight], lr=7).state_dict())
    assert adam.state_dict() == state
    del state["param_groups"][0]["eps"]
    adam.load_state_dict(state)
    assert adam.param_groups[0]["eps"] == 0.5
    assert loaded(mg) == (2, 0.5) == loaded(required("torch"))


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tie_through_a_view_survives_a_file_and_assign(is_tied, tmp_path):
    def autoencoder(is_tied):
        model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False))
        if is_tied:
            model[1].weight = nn.Parameter(model[0].weight.t())
        return model

    mg.save((saved := autoencoder(is_tied)).state_dict(), tmp_path / "weights")
    with mg.device("meta"):
        model = autoencoder(True)
    model.load_state_dict(mg.load(tmp_path / "weights"), assign=True)
    for each in (saved, model):
        each[0].weight.data += 1
    assert plain(model.state_dict()) == plain(saved.state_dict())


def test_a_shared_buffer_stays_shared_when_it_is_converted():
    model, count = nn.Sequential(nn.Identity(), nn.Identity()), mg.zeros(())
    for layer in model:
        layer.register_buffer("count", count)
    model.double()[0].count.add_(1)
    assert (model[1].count.item(), count.item()) == (1, 0)
