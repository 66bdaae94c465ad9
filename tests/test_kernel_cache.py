"""The kernel cache stays within its limit, and removing files from it breaks nobody."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_surroundings import finish, start

from minigrad.devices import cache
from minigrad.devices.cpu import toolchain
from minigrad.devices.cuda import driver, nvrtc


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache with room for ten of the kernels below."""
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 10_000)
    monkeypatch.setattr(cache, "SPARE_BYTES", 3000)
    return cache.cache_folder()


def kernel(number, size=1000):
    return cache.cached_file([str(number)], ".cubin" if number % 2 else ".so", lambda: bytes(size - 32))


def test_the_least_recently_used_go_first(folder):
    favourite, paths = kernel(0), []
    for number in range(1, 50):
        paths.append(kernel(number))
        assert cache.cached_file(["0"], ".so", lambda: pytest.fail("removed though in use")) == favourite
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 10_000
    kept = [path.exists() for path in paths]
    assert kept == sorted(kept) and sum(kept) >= 6


def test_a_kernel_larger_than_the_limit_is_still_served():
    assert kernel(0, size=20_000).stat().st_size == 20_000


def test_choices_and_other_peoples_files_stay(folder, tmp_path):
    choice = cache.cached_file(["a matmul"], ".choice", lambda: b"\2")
    files = [folder / "notes.txt", folder / "mine.so", folder / f"{'a' * 40}.so.bak", tmp_path / f"{'a' * 40}.so"]
    for path in files:
        path.write_bytes(bytes(20_000))
    (link := folder / f"{'b' * 40}.so").symlink_to(files[0])
    (inner := folder / f"{'c' * 40}.so").mkdir()
    paths = [kernel(number) for number in range(30)]
    assert all(path.exists() for path in (choice, link, inner, *files, *paths[-7:])) and not paths[0].exists()


def test_most_writes_and_all_reads_leave_the_folder_unlisted(monkeypatch):
    trims = []
    monkeypatch.setattr(cache, "_trim", lambda *arguments: trims.append(arguments))
    for number in [*range(60)] * 2:
        kernel(number, size=100)
    assert len(trims) == 2


def test_a_library_that_vanishes_before_it_is_loaded_is_rebuilt(monkeypatch):
    compiler, found = toolchain.find(), []

    def vanishing(*arguments):
        found.append(cache.cached_file(*arguments))
        if len(found) == 1:
            found[0].unlink()
        return found[-1]

    monkeypatch.setattr(toolchain, "cached_file", vanishing)
    assert compiler.load("int answer(void) { return 42; }").answer() == 42 and len(found) == 2


def test_a_cubin_that_vanishes_before_it_is_loaded_is_rebuilt(monkeypatch):
    def raw_module(path):
        return SimpleNamespace(path=path, compile=Path(path).read_bytes)

    monkeypatch.setattr(driver, "cupy", lambda: SimpleNamespace(RawModule=raw_module))
    monkeypatch.setattr(driver, "architecture", lambda: "sm_90")
    monkeypatch.setattr(nvrtc, "compile_kernels", lambda source, architecture: kernel(1))
    os.unlink(cubin := kernel(1))
    assert nvrtc.load("source", cubin).path == str(cubin) and cubin.exists()


@pytest.mark.slow
def test_processes_that_trim_side_by_side(folder, tmp_path):
    code = """
import os, random
from pathlib import Path
from minigrad.devices import cache
cache.LIMIT_BYTES, cache.SPARE_BYTES = 100_000, 5000
for number in random.Random(int(os.environ["SEED"])).choices(range(250), k=500):
    build = lambda: cache.cached_file([str(number)], ".so", lambda: bytes([number]) * 968)
    assert cache.load_or_rebuild(lambda path: Path(path).read_bytes(), build(), build)[:968] == bytes([number]) * 968
"""
    for process in [start(code, tmp_path, SEED=str(seed)) for seed in range(3)]:
        finish(process)
    assert 50_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 100_000 + 3 * 6000
