"""mg.save and mg.load, and the files that they exchange with the safetensors library and PyTorch."""

import functools
import io
import json
import math
import os
import pickle
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import assert_close, required, room_for

import minigrad as mg
from minigrad.base import dtypes

VERSION_1 = Path(__file__).parents[1] / "data" / "saved-v1.safetensors"
PLAIN = {
    "numbers": [0, -(2**100), 0.1, -0.0, math.inf, True, None, 1 - 2j],
    "text": 'ü "犬" \\ \0 \udc80',
    7: {(1, "a"): ((), [], {}), "dict": {"tensor": "not one"}},
    "dtype": mg.bfloat16,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def again(x, path, **options):
    mg.save(x, path)
    return mg.load(path, **options)


def test_plain_values_keep_their_types(path):
    assert repr(again(PLAIN, path)) == repr(PLAIN)
    assert math.isnan(again(math.nan, path))


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_and_layout(dtype, path):
    x = (mg.rand(3, 4) * 100).to(dtype) * (1 + 1j if dtype.is_complex else True)
    given = [x, x.T, x[1:, ::2], x[0, 0], x[:0], x[:1].expand(2, 4)]
    for found, wanted in zip(again(given, path), given, strict=True):
        assert (found.dtype, found.shape, found.tolist()) == (dtype, wanted.shape, wanted.tolist())


def test_tied_weights_stay_tied_and_are_stored_once(path, device):
    def tied():
        model = mg.nn.Sequential(mg.nn.Embedding(50, 40), mg.nn.Linear(40, 50, bias=False)).to(mg.bfloat16)
        model[1].weight = model[0].weight
        return model

    model, other = tied(), tied()
    loaded = again(model.state_dict(), path)
    assert path.stat().st_size < 1.2 * 50 * 40 * 2
    other.load_state_dict(loaded)
    assert other[0].weight is other[1].weight
    assert_close(other[1].weight, model[0].weight, 0)
    assert (loaded["0.weight"].device, loaded["0.weight"].dtype) == (device, mg.bfloat16)
    loaded["0.weight"].zero_()
    assert not loaded["1.weight"].any()


def test_names_that_collide(path):
    given = {"a.b": mg.ones(1), "a": {"b": mg.zeros(2)}, "__metadata__": mg.ones(3), 1: mg.ones(4), "1": np.ones(5)}
    found = again(given, path)
    assert [len(x) for x in (found["a.b"], found["a"]["b"], found["__metadata__"], found[1], found["1"])] == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert isinstance(found["1"], np.ndarray)


def test_map_location(path):
    mg.save(mg.ones(2, device="xpu"), path)
    places = [None, "cpu", {"xpu": "cpu"}, lambda x, location: x, lambda x, location: None]
    assert [mg.load(path, place).device for place in places] == ["xpu", "cpu", "cpu", "cpu", "xpu"]
    rewrite(path, tree=json.dumps({"tensor": "tensor", "device": "absent"}))
    with pytest.warns(UserWarning, match="'absent' device is not available"):
        assert mg.load(path).device == "cpu"


def test_open_files():
    mg.save({"p": mg.nn.Parameter(mg.arange(3.0))}, buffer := io.BytesIO())
    found = mg.load(io.BytesIO(buffer.getvalue()))["p"]
    assert (type(found), found.requires_grad, found.tolist()) == (mg.nn.Parameter, True, [0, 1, 2])
    reader, writer = os.pipe()
    mg.save("piped", f"/dev/fd/{writer}")
    os.close(writer)
    assert mg.load(f"/dev/fd/{reader}") == "piped"
    os.close(reader)


def test_a_loop_of_ones_own_goes_on_with_the_same_bits(path):
    def make():
        model = mg.nn.Sequential(mg.nn.Linear(4, 4), mg.nn.Dropout(0.5))
        optimizer = mg.optim.AdamW(model.parameters())
        return model, optimizer, mg.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)

    def train(model, optimizer, schedule):
        for _ in range(3):
            model(mg.randn(2, 4)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
        return model[0].weight.tolist()

    train(*(first := make()))
    mg.save([[part.state_dict() for part in first], mg.get_rng_state()], path)
    wanted, second, (states, random) = train(*first), make(), mg.load(path)
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    mg.set_rng_state(random)
    assert train(*second) == wanted


def test_files_pass_to_and_from_pytorch(path):
    torch, library = required("torch"), required("safetensors.torch")
    ours, theirs = mg.nn.Linear(3, 2).to(mg.bfloat16), torch.nn.Linear(3, 2).bfloat16()
    mg.save(ours.state_dict(), path)
    theirs.load_state_dict(library.load_file(path))
    assert theirs.weight.tolist() == ours.weight.tolist()
    kinds = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    written = {name: (torch.rand(2, 3) * 9).to(getattr(torch, name)) for name in kinds}
    library.save_file(written, path, {"format": "pt"})
    assert {name: x.tolist() for name, x in mg.load(path).items()} == {name: x.tolist() for name, x in written.items()}
    torch.save(written, path)
    with pytest.raises(ValueError, match=r"torch\.save.*would run code"):
        mg.load(path)


def test_version_1_opens():
    found = mg.load(VERSION_1)
    assert repr(found["plain"]) == repr(PLAIN)
    assert found["tied"][0] is found["tied"][1]
    assert (found["tied"][0].dtype, found["tied"][0].tolist()) == (mg.bfloat16, [[0, 2], [1, 3]])
    assert (type(found["parameter"]), found["parameter"].tolist()) == (mg.nn.Parameter, [1 + 2j])
    assert (found["array"].dtype, found["array"].tolist(), found["on xpu"].device) == (np.uint16, [1, 2], "xpu")


def rewrite(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata | changes)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: rewrite(path, version="2"), "version 2, which needs a newer minigrad"),
        (lambda path: rewrite(path, tree="{"), "damaged"),
        (lambda path: rewrite(path, tree='{"call": "os.system"}'), "damaged"),
        (lambda path: rewrite(path, tree='{"array": "absent"}'), "'absent' is missing"),
        (lambda path: rewrite(path, tree="[" * 10**6 + "]" * 10**6), "nested too deeply"),
        (lambda path: rewrite(path, tree=json.dumps({"complex": [10**400, 0]})), "damaged"),
        (lambda path: os.truncate(path, 0), "empty"),
        (lambda path: os.truncate(path, 30), "truncated.*inside its header"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), r"truncated: it has \d+ of \d+ bytes"),
        (lambda path: path.write_text("<html>not found</html>"), "not a safetensors file"),
        (lambda path: path.write_bytes(pickle.dumps({"a": "b" * 20})), "a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(spoil, words, path):
    mg.save({"x": mg.ones(9)}, path)
    spoil(path)
    with pytest.raises(ValueError, match=f"cannot load .*{path.name}.*{words}"):
        mg.load(path)


def test_an_array_that_is_named_twice_is_stored_once_and_read_once(path):
    shared = np.arange(1000.0)
    found = again([shared, shared, shared.copy(), np.arange(3) * 1j, np.arange(3) * 2j], path)
    assert found[0] is found[1] is not found[2] and np.array_equal(found[1], shared)
    assert path.stat().st_size < 2.5 * shared.nbytes and found[4].tolist() == [0, 2j, 4j]


def nested(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


@pytest.mark.parametrize(
    ("start", "end", "depth"), [("[", "]", 499), ('{"tuple": [', "]}", 499), ('{"dict": [[0, ', "]]}", 333)]
)
def test_the_deepest_tree_that_save_can_write_opens_from_deep_in_a_program(path, start, end, depth):
    def load(calls):
        return load(calls - 1) if calls else mg.load(path)

    mg.save(1, path)
    rewrite(path, tree=start * depth + "7" + end * depth)
    limit, found = sys.getrecursionlimit(), load(500)
    for _ in range(depth):
        found = found[0]
    assert (found, sys.getrecursionlimit()) == (7, limit)


def test_a_mismatch_leaves_the_model_untouched(path):
    model = mg.nn.Linear(2, 2)
    before, zeros = model.weight.tolist(), {"weight": mg.zeros(2, 2)}
    for rest, words in ({}, r"missing \['bias'\]"), ({"bias": mg.zeros(3)}, r"'bias'.*\(2,\), got \(3,\)"):
        with pytest.raises(RuntimeError, match=words):
            model.load_state_dict(again(zeros | rest, path))
        assert model.weight.tolist() == before
    with pytest.raises(ValueError, match="no optimizer's state"):
        mg.optim.SGD(model.parameters()).load_state_dict(model.state_dict())


def test_a_save_that_fails_leaves_the_old_file(path):
    mg.save("old", path)
    (cycle := []).append(cycle)
    for bad, words in (
        ({"m": mg.nn.ReLU()}, r"obj\['m'\].*state_dict"),
        (cycle, "itself"),
        (nested(lambda x: [x], 2000), "nested too deeply"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked array"),
        (mg.ones(1, device="meta"), "no data"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            mg.save(bad, path)
    with room_for(1 << 20), pytest.raises(OSError, match=f"too large.*{path.name}"):
        mg.save(mg.ones(1 << 20), path)
    assert (mg.load(path), os.listdir(path.parent)) == ("old", [path.name])


def test_a_kill_during_a_save_leaves_the_old_file(path):
    mg.save("old", path)
    code = "import os, sys, minigrad as mg; os.fsync = lambda _: os.kill(os.getpid(), 9); mg.save('new', sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, path], cwd=VERSION_1.parents[2]).returncode == -signal.SIGKILL
    assert (mg.load(path), len(os.listdir(path.parent))) == ("old", 2)
    assert (again("newer", path), os.listdir(path.parent)) == ("newer", [path.name])


def test_the_file_is_on_the_disk_before_it_has_its_name_and_the_name_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    mg.save(1, path)
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


def test_links_and_permissions_stay(path):
    mg.save(1, path)
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    mg.save(2, link)
    assert (link.is_symlink(), mg.load(path), stat.S_IMODE(path.stat().st_mode)) == (True, 2, 0o640)
