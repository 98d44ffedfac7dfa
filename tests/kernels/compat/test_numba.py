"""The compile cache only saves time, and Numba may lose any of its private names."""

import errno
import importlib.util
import os
from pathlib import Path

import numba
import numba.core.ccallback
import pytest

from gpureplay_kernels.compat.numba import compiler_lock, entry_point, jit_callback, jit_kernel
from tests.concurrency import python


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["kernel", "callback"])
def start(request, tmp_path, cache):
    """Defines a kernel anew and calls it, as a new process would. Returns whether it came from the cache."""
    source = tmp_path / "source.py"
    source.write_text("def double(x):\n    return 2 * x\n")

    def run(digest="one", argument=21):
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(__name__, source))
        exec(compile(source.read_text(), source, "exec"), vars(module))
        if request.param == "callback":
            callback = jit_callback(module.double, digest, numba.typeof(argument)(numba.typeof(argument)))
            assert callback.ctypes(argument) == 2 * argument
            return bool(callback.cache_hits)
        kernel = jit_kernel(module.double, digest)
        assert kernel(argument) == 2 * argument
        return bool(kernel.stats.cache_hits)

    return run


def files(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def test_each_version_and_signature_compiles_once(start):
    assert [start(), start("two"), start(argument=0.25)] == [False] * 3
    assert [start(), start("two"), start(argument=0.25)] == [True] * 3


def test_a_fresh_install_of_the_same_sources_finds_the_cache(start, tmp_path):
    start()
    os.utime(tmp_path / "source.py", (1, 1))
    assert start()


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeros in the machine code": lambda content: content.replace(b"\x7fELF", bytes(4)),
    "another file": lambda content: b"not a kernel" * 9,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_compiled_again_and_mended(start, cache, damage):
    start()
    [path] = files(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [False, True]


def test_a_full_disk_leaves_nothing_behind(start, cache, monkeypatch):
    def fill(path, content):
        path.write_text("as much as fits")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", fill)
        assert [start(), start(), files(cache)] == [False, False, []]
    assert [start(), start()] == [False, True]


def test_a_file_that_cannot_be_read_or_replaced(start, cache):
    start()
    [path] = files(cache)
    path.unlink()
    path.mkdir()
    assert [start(), start(), files(cache)] == [False, False, []]


def test_no_folder_can_be_written_to(start, cache, tmp_path, monkeypatch):
    """Files stand where the folders would, since permissions do not stop root."""
    for blocked in (cache, tmp_path / "__pycache__"):
        blocked.touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(cache))
    assert [start(), start()] == [False, False]


@pytest.mark.parametrize("start", ["kernel"], indirect=True)
@pytest.mark.parametrize("name", ["load_overload", "save_overload", "cache_path"])
def test_numbas_own_cache_serves_if_its_insides_change(start, cache, monkeypatch, name):
    njit, hidden = numba.njit, []

    class Renamed:
        """Keeps the name from our first look, and from none of Numba's."""

        def __init__(self, inner):
            self.inner, self.looked = inner, False

        def __getattr__(self, wanted):
            if wanted == name and not self.looked:
                self.looked = True
                hidden.append(name)
                raise AttributeError(name)
            return getattr(self.inner, wanted)

    def renaming(**options):
        def decorate(function):
            dispatcher = njit(**options)(function)
            dispatcher._cache = Renamed(dispatcher._cache)
            return dispatcher

        return decorate

    monkeypatch.setattr(numba, "njit", renaming)
    assert [start(), start(), hidden] == [False, True, [name] * 2]
    assert {path.suffix for path in files(cache)} == {".nbi", ".nbc"}


@pytest.mark.parametrize("start", ["callback"], indirect=True)
def test_callbacks_compile_each_time_without_numbas_class_for_them(start, cache, monkeypatch):
    cfunc, hidden = numba.cfunc, numba.core.ccallback.CFunc

    def public(*arguments, **options):
        monkeypatch.setattr(numba.core.ccallback, "CFunc", hidden, raising=False)  # for Numba's own use
        return cfunc(*arguments, **options)

    monkeypatch.setattr(numba, "cfunc", public)
    for _ in range(2):
        monkeypatch.delattr(numba.core.ccallback, "CFunc")
        assert not start()
    assert files(cache) == []


def test_a_dispatcher_that_gives_no_entry_point_is_called_itself():
    dispatcher = numba.njit(lambda x: x + 1)
    assert entry_point(dispatcher, int) is not dispatcher
    dispatcher.compile = lambda signature: None
    assert entry_point(dispatcher, int) is dispatcher


# Numba's public decorator and nothing more: it refuses undocumented options, and its result can only be called.
PUBLIC_NUMBA = """
import numba, numba.core.cpu, numpy as np
njit = numba.njit

def public(function=None, *, cache=False, error_model=None):
    def decorate(function):
        dispatcher = njit(cache=cache, error_model=error_model)(function)
        return (lambda *arguments: dispatcher(*arguments)) if cache else dispatcher
    return decorate

numba.njit = public
options = vars(numba.core.cpu).pop("CPUTargetOptions")
import gpureplay, gpureplay_kernels.cpu
numba.njit, numba.core.cpu.CPUTargetOptions = njit, options

buffer = gpureplay.ReplayBuffer(1, device="cpu")
buffer.add({"x": np.arange(3)})
print(buffer.sample(2)["x"].tolist())
"""


@pytest.mark.slow
def test_the_real_kernels_need_only_public_numba(cache, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache))
    assert python("-c", PUBLIC_NUMBA).strip() == "[[0, 1, 2], [0, 1, 2]]"


PLAIN_BUFFER = """
import numpy as np, gpureplay

buffer = gpureplay.ReplayBuffer(9, device="cpu")
buffer.add({"obs": np.ones(3), "terminated": False})
buffer.sample(2)
"""


@pytest.mark.slow
def test_a_plain_buffer_compiles_no_option_that_it_does_not_use(cache, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache))
    python("-c", PLAIN_BUFFER)
    compiled = {path.name.rpartition("_")[0] for path in files(cache)}
    assert compiled == {"write", "read_rows", "choose_uniformly", "copy"}


def test_the_compilers_lock_may_vanish(monkeypatch):
    monkeypatch.delattr("numba.core.compiler_lock.global_compiler_lock")
    with (lock := compiler_lock()):
        assert lock.acquire(blocking=False)
        lock.release()
