"""Datasets and loaders, and the switches and GPU queries that training scripts touch."""

import collections
import importlib
import itertools

import numpy as np
import pytest
from helpers import required

import minigrad as mg
from minigrad import backends
from minigrad.cuda import accelerator
from minigrad.ops.random import Generator
from minigrad.utils import data
from minigrad.utils.data.dataloader import DataLoader

Pair = collections.namedtuple("Pair", "x y")


def plain(x):
    """A batch, with the types of its containers and the dtypes of its tensors."""
    if isinstance(x, dict):
        return {key: plain(item) for key, item in x.items()}
    if isinstance(x, (list, tuple)):
        return type(x).__name__, [*map(plain, x)]
    return (str(x.dtype).split(".")[-1], x.tolist()) if hasattr(x, "dtype") else x


def datasets(lib, module):
    class Stream(module.IterableDataset):
        def __iter__(self):
            return ((i, np.float32(i)) for i in range(7))

        def __len__(self):
            return 7

    class Doubled(module.TensorDataset):
        def __getitem__(self, i):
            return self.tensors[0][i] * self.tensors[0][i].sum()

    table = module.TensorDataset(lib.arange(14.0).reshape(7, 2), lib.arange(7))
    mixed = [
        {"t": lib.full((2,), i), "n": (i, i / 2, i > 2, str(i)), "p": Pair(np.ones(2) * i, [np.int32(i)]), "s": "a" * i}
        for i in range(7)
    ]
    subset = module.Subset(module.Subset(table, [6, 5, 4, 3, 2, 1, 0]), [1, -1, 3, 3, 0])
    return {"table": table, "subset": subset, "subclass": Doubled(*table.tensors), "mixed": mixed, "stream": Stream()}


@pytest.mark.parametrize("name", ["table", "subset", "subclass", "mixed", "stream"])
def test_batches(name):
    torch = required("torch")
    cases = [{}, {"batch_size": 3}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}]
    cases += [{"batch_size": 4, "collate_fn": len}]
    cases += [{"sampler": [4, 0, 2], "batch_size": 2}, {"batch_sampler": [[1], [3, 0]]}] * (name != "stream")
    for options in cases:
        ours, theirs = (
            m.DataLoader(datasets(lib, m)[name], **options) for lib, m in [(mg, data), (torch, torch.utils.data)]
        )
        assert (len(ours), plain(list(ours))) == (len(theirs), plain(list(theirs))), options


def test_a_table_is_indexed_once_for_a_batch(device):
    (part,) = data.random_split(data.TensorDataset(mg.arange(64.0).reshape(32, 2)), [1.0])
    launches = []
    for size in (2, 32):
        with mg.profile() as p:
            (x,) = next(iter(DataLoader(part, size, num_workers=2, pin_memory=True)))
        launches.append(p.launches)
    assert launches[0] == launches[1]
    assert x.device == device and x.tolist() == [[2 * i, 2 * i + 1] for i in part.indices]


def test_shuffling_follows_the_seed():
    def epochs(seed, **options):
        mg.manual_seed(seed)
        loader = DataLoader(range(20), 6, shuffle=True, **options)
        return [mg.cat(list(loader)).tolist() for _ in range(2)]

    first, second = epochs(1)
    assert sorted(first) == sorted(second) == [*range(20)] and first != second
    assert epochs(1) == [first, second] != epochs(2)
    assert epochs(1, generator=Generator().manual_seed(5)) == epochs(2, generator=Generator().manual_seed(5))


def test_random_samplers():
    drawn = list(data.RandomSampler(range(5), num_samples=12))
    assert len(drawn) == 12 and sorted(drawn[:5]) == sorted(drawn[5:10]) == [*range(5)]
    endless = data.RandomSampler(range(5), replacement=True, num_samples=10**10)
    counts = collections.Counter(itertools.islice(endless, 3000))
    assert sorted(counts) == [*range(5)] and all(500 < count < 700 for count in counts.values())
    assert len(DataLoader(range(5), 64, sampler=endless)) == 10**10 // 64
    assert len(list(data.RandomSampler(range(5), True, 1500))) == 1500


@pytest.mark.parametrize(("lengths", "sizes"), [([7, 0, 4], [7, 0, 4]), ([0.3, 0.3, 0.4], [4, 3, 4])])
def test_random_split(lengths, sizes):
    parts = data.random_split(range(100, 111), lengths)
    joined = [x for part in parts for x in part]
    assert [*map(len, parts)] == sizes and sorted(joined) == [*range(100, 111)] != joined


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("first sizes", lambda: data.TensorDataset(mg.ones(2), mg.ones(3))),
        ("add up", lambda: data.random_split(range(5), [2, 2])),
        ("add up", lambda: data.random_split(range(5), [6, -1])),
        ("positive", lambda: DataLoader([1], 0)),
        ("empty", lambda: DataLoader([], shuffle=True)),
        ("not both", lambda: DataLoader([1], shuffle=True, sampler=[0])),
        ("takes the place", lambda: DataLoader([1], 2, batch_sampler=[[0]])),
        ("no shuffle", lambda: DataLoader(data.IterableDataset(), shuffle=True)),
        ("need workers", lambda: DataLoader([1], num_workers=1, worker_init_fn=print)),
        ("cannot be changed", lambda: setattr(DataLoader([1]), "batch_size", 2)),
        ("equal length", lambda: data.default_collate([[1], [1, 2]])),
        ("collate_fn", lambda: data.default_collate([None])),
    ],
)
def test_misuse(words, call):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        call()


def test_backend_switches(monkeypatch):
    cudnn = importlib.import_module("minigrad.backends.cudnn")
    monkeypatch.setattr(backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(cudnn, "benchmark", True)
    assert backends.get_float32_matmul_precision() == "high" and backends.cudnn.benchmark
    with pytest.raises(AttributeError, match="not supported"):
        cudnn.enabled = False
    try:
        for wanted in (True, False):
            cudnn.deterministic = wanted
            assert mg.are_deterministic_algorithms_enabled() is wanted
        mg.use_deterministic_algorithms(True)
        cudnn.deterministic = False
        assert mg.are_deterministic_algorithms_enabled()
    finally:
        mg.use_deterministic_algorithms(False)


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr("minigrad.devices.cuda.driver.why_unavailable", lambda: "no GPU was found")
    expected = mg.rand(4).tolist()
    mg.manual_seed(0)
    mg.cuda.manual_seed_all(7), mg.cuda.empty_cache()
    assert mg.rand(4).tolist() == expected
    assert (mg.cuda.device_count(), mg.cuda.memory_allocated(), mg.cuda.is_bf16_supported()) == (0, 0, False)
    assert accelerator.current_accelerator() is None
    with pytest.warns(UserWarning, match="disabled"):
        scaler = mg.cuda.amp.GradScaler()
    with mg.cuda.amp.autocast():
        assert scaler.scale(mg.ones(1, 2) @ mg.ones(2)).tolist() == [2]
    with pytest.raises(RuntimeError, match="no GPU"):
        mg.cuda.get_device_name()


def test_with_a_gpu(gpu):
    mg.manual_seed(7)
    expected = mg.rand(4, device=gpu).tolist()
    mg.manual_seed(0)
    mg.cuda.manual_seed(7)
    assert mg.rand(4, device=gpu).tolist() == expected != mg.rand(4).tolist()
    mg.cuda.set_device(mg.cuda.current_device())
    mg.cuda.synchronize("cuda:0")
    assert mg.device(gpu).describe().startswith(mg.cuda.get_device_name(0))
    assert accelerator.current_accelerator().type == "cuda"
    with mg.cuda.amp.autocast():
        assert (mg.ones(2, 2, device=gpu) @ mg.ones(2, 2, device=gpu)).dtype is mg.float16
    with pytest.raises(ValueError, match="one cuda device"):
        mg.cuda.set_device(1)


def test_gpu_memory(gpu, request):
    if request.config.getoption("--no-gpu-pool"):
        pytest.skip("it counts the pool")
    x = mg.arange(2**22, device=gpu)
    held = mg.cuda.memory_allocated()
    assert mg.cuda.memory_reserved() >= held
    del x
    mg.cuda.empty_cache()
    assert mg.cuda.memory_allocated() <= held - 2**25
