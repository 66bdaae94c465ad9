"""Missing tools, a damaged cache, forks: each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import minigrad as mg
from minigrad.devices.cache import usable_cores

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


def start(code, cache, **variables):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(mg.__file__).parents[1]),
        "MINIGRAD_CACHE": str(cache),
        **variables,
    }
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return errors


def test_no_compiler(tmp_path):
    assert finish(start(STEP, tmp_path, CC="no-such-compiler")).count("no working C compiler") == 1


def test_no_openmp(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nfor a in "$@"; do [ "$a" = -fopenmp ] && exit 1; done\nexec cc "$@"\n')
    compiler.chmod(0o755)
    assert finish(start(STEP, tmp_path, CC=str(compiler))).count("no OpenMP") == 1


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
    finish(start(SMALL_STEP, tmp_path, CC="cc -DANOTHER_PROCESSOR"))
    assert len(files()) == 2 * len(filled)


def test_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(SMALL_STEP, tmp_path / "file" / "cache")) == ""


def test_container_quota_limits_the_cores(tmp_path):
    quota = tmp_path / "cpu.max"
    unlimited = usable_cores(quota)
    for content, expected in (("max 100000", unlimited), ("150000 100000", 1), ("20000 100000", 1)):
        quota.write_text(content)
        assert usable_cores(quota) == expected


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


def test_out_of_gpu_memory(gpu):
    with pytest.raises(MemoryError, match="Out of memory"):
        mg.ones(1 << 40, device=gpu)
    assert mg.ones(3, device=gpu).sum().item() == 3
