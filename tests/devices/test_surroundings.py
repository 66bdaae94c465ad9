"""Missing tools, a damaged cache, forks: each in a process of its own."""

import pytest
from processes import finish, start

import minigrad as mg
from minigrad.devices.building import usable_cores
from minigrad.devices.cpu.memory import free_bytes

STEP = """
import minigrad as mg
w = mg.ones(300, 300, requires_grad=True)
optimizer = mg.optim.SGD([w], lr=1.0)
def step(x):
    (x.T @ w).relu().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return w.detach().mean()
step, x = mg.compile(step), mg.full((300, 2), 0.125)
assert [step(x).item() for _ in range(2)] == [0.75, 0.5]
assert mg.compile(lambda x: x.T + 1)(x).tolist() == [[1.125] * 300] * 2
"""

SMALL_STEP = "import minigrad as mg; assert mg.compile(lambda x: x * x + 1)(mg.full((2,), 3.0)).tolist() == [10, 10]"


def test_no_compiler(tmp_path):
    assert finish(start(STEP, tmp_path, CC="no-such-compiler")).count("no working C compiler") == 1


def test_no_openmp(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nfor a in "$@"; do [ "$a" = -fopenmp ] && exit 1; done\nexec cc "$@"\n')
    compiler.chmod(0o755)
    assert finish(start(STEP, tmp_path, CC=str(compiler))).count("no OpenMP") == 1


@pytest.mark.slow
def test_cache_is_shared_reused_and_repaired(tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")}

    for process in [start(SMALL_STEP, tmp_path) for _ in range(2)]:
        finish(process)
    filled = files()
    finish(start(SMALL_STEP, tmp_path))
    assert files() == filled != {}
    for path in filled:
        path.write_bytes(path.read_bytes()[:5000])
    finish(start(SMALL_STEP, tmp_path))
    assert all(path.stat().st_size > 5000 for path in filled)


@pytest.mark.slow
def test_cache_from_another_processor(tmp_path):
    """The command is the same, and what it takes the processor to be is not."""
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -D$PROCESSOR\n')
    compiler.chmod(0o755)
    counts = []
    for processor in ("ONE", "ANOTHER"):
        finish(start(SMALL_STEP, tmp_path, CC=str(compiler), PROCESSOR=processor))
        counts.append(len([*tmp_path.rglob("*.so")]))
    assert counts[1] == 2 * counts[0] > 0


def test_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(SMALL_STEP, tmp_path / "file" / "cache")) == ""


def test_container_quota_limits_the_cores(tmp_path):
    quota = tmp_path / "cpu.max"
    unlimited = usable_cores(quota)
    for content, expected in (("max 100000", unlimited), ("150000 100000", 1), ("20000 100000", 1)):
        quota.write_text(content)
        assert usable_cores(quota) == expected


def test_container_limit_bounds_the_free_memory(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        return free_bytes(tmp_path)

    assert free_bytes(tmp_path) is None
    assert write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   90 kB\nSwapFree: 10 kB\n") == 102_400
    write("sys/fs/cgroup/memory.stat", "anon_thp 7\nanon 1000\nfile 4000\n")
    assert [write("sys/fs/cgroup/memory.max", limit) for limit in ("max\n", "5000\n")] == [102_400, 4000]


def test_step_after_fork(tmp_path):
    forking = """
import os, signal
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if step(x).item() == 0.25 else 1)
assert os.wait()[1] == 0 and step(x).item() == 0.25
"""
    assert "Error" not in finish(start(STEP + forking, tmp_path))


def test_import_loads_no_optional_package_and_ignores_a_users_ops_module(tmp_path):
    for name in ("ops", "devices"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import minigrad\n"
    code += "assert not {'cupy', 'cuda', 'torch', 'jax', 'rich'} & set(sys.modules)"
    assert finish(start(code, tmp_path)) == ""


def test_without_cupy(tmp_path):
    code = "import sys; sys.modules['cupy'] = None; import minigrad as mg\n"
    code += "try: mg.ones(2).cuda()\nexcept RuntimeError as error: print(error, mg.ones(2).sum(), file=sys.stderr)"
    errors = finish(start(code, tmp_path))
    assert all(words in errors for words in ("CuPy is not installed", "cuda13", "tensor(2.)"))


def test_out_of_memory(device, mode):
    x = mg.ones(1 << 23, 1)
    with pytest.raises(MemoryError, match=r"(?s)(Out of|Unable to allocate|out of global).*smaller batch"):
        mode(lambda x: (x @ x.T).sum())(x if device != "xpu" else x[: 1 << 17])
    assert mode(mg.sum)(mg.ones(3)).item() == 3
