"""The kernel cache stays within its limit, and removing files from it breaks nobody."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from processes import finish, start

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


def test_an_entry_is_tied_to_its_name():
    compiler = toolchain.find()
    sources = [f"int answer(void) {{ return {number}; }}" for number in (1, 2)]
    recipes = [(source, compiler.identity, *compiler.command) for source in sources]
    other = cache.cached_file(recipes[1], ".so", lambda: toolchain._compile(compiler.command, sources[1]))
    os.replace(other, cache.cached_file(recipes[0], ".so", bytes))
    assert compiler.load(sources[0]).answer() == 1


def give_away(path, user=-1, group=-1):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, user, group)


def share_with_a_group(path):
    give_away(path, group=4321)
    path.chmod(0o770)


OPENINGS = {
    "anyone may write it": lambda path: path.chmod(0o707),
    "a group may write it": share_with_a_group,
    "another user's": lambda path: give_away(path, user=4321),
}


def planted(tmp_path, monkeypatch):
    """An entry with the right hashes, as anyone could make it."""
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path / "above" / "cache"))
    return cache.cached_file(["key"], ".so", lambda: b"theirs")


def fetched():
    return cache.cached_file(["key"], ".so", lambda: b"ours").read_bytes()[:-32]


@pytest.mark.parametrize("level", range(3), ids=["v1", "the cache", "a folder above"])
@pytest.mark.parametrize("opening", OPENINGS)
def test_a_cache_that_another_user_could_change_is_not_used(tmp_path, monkeypatch, opening, level):
    entry = planted(tmp_path, monkeypatch)
    OPENINGS[opening](entry.parents[level])
    with pytest.warns(UserWarning, match=f"another user could change {entry.parents[level]}\\. ") as caught:
        assert [fetched(), fetched()] == [b"ours"] * 2
    assert len(caught) == 1
    assert [*entry.parent.iterdir()] == [entry] and entry.read_bytes().startswith(b"theirs")


def test_a_link_does_not_hide_an_open_cache(tmp_path, monkeypatch):
    entry = planted(tmp_path, monkeypatch)
    (tmp_path / "v1").symlink_to(entry.parent)
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    assert fetched() == b"theirs"
    entry.parent.chmod(0o1777)
    with pytest.warns(UserWarning, match="another user"):
        assert fetched() == b"ours"


@pytest.mark.parametrize("opening", OPENINGS)
def test_an_entry_that_another_user_could_change_is_rebuilt(tmp_path, monkeypatch, opening):
    OPENINGS[opening](entry := planted(tmp_path, monkeypatch))
    assert fetched() == b"ours" == entry.read_bytes()[:-32]


@pytest.mark.filterwarnings("error")
def test_a_cache_is_private_under_any_umask_and_may_lie_in_a_sticky_folder(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    before = os.umask(0)
    try:
        entry = planted(tmp_path, monkeypatch)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (entry, *entry.parents[:3])] == [0o600, 0o700, 0o700, 0o700]
    assert fetched() == b"theirs"


@pytest.mark.filterwarnings("error")
def test_a_group_of_one_may_write_the_cache(tmp_path, monkeypatch):
    entry = planted(tmp_path, monkeypatch)
    if cache._own_group() != entry.stat().st_gid:
        pytest.skip("the user has no group of their own")
    entry.parents[1].chmod(0o775)
    assert fetched() == b"theirs"
