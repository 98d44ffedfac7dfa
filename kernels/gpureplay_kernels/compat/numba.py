"""Numba's private names, each behind the public call that is slower, and the cache of compiled kernels."""

import contextlib
import hashlib
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable


def _known(**options: bool) -> dict[str, bool]:
    """Those of Numba's undocumented options that it still takes. It refuses others only as it compiles."""
    try:
        from numba.core.cpu import CPUTargetOptions
    except ImportError:
        return {}
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


# Kernels allocate nothing, and neither C nor Python calls a helper. Leaving those parts out shortens compiling.
_KERNEL_OPTIONS = {"error_model": "numpy", **_known(_nrt=False, no_cfunc_wrapper=True)}
_HELPER_OPTIONS = _KERNEL_OPTIONS | _known(no_cpython_wrapper=True)


def compiler_lock() -> Any:
    """The reentrant lock that Numba compiles under, or else one that only our own compiling takes."""
    try:
        from numba.core.compiler_lock import global_compiler_lock

        return global_compiler_lock._lock
    except (ImportError, AttributeError):
        return threading.RLock()


def jit_helper(function: Callable[..., Any], inline: bool) -> Any:
    """Unlike `njit`, this does not compile a copy for each constant that it is called with."""
    return register_jitable(**_HELPER_OPTIONS, **_known(forceinline=inline))(function)


def jit_kernel(function: Callable[..., Any], digest: str) -> Any:
    """A dispatcher whose code is kept on disk, if any folder can be written to.

    `digest` is of every source that the kernel depends on: Numba watches only the file that defines it.
    """
    function.__qualname__ += f"_{digest}"
    try:
        dispatcher = numba.njit(cache=True, **_KERNEL_OPTIONS)(function)
    except (RuntimeError, OSError):
        return numba.njit(**_KERNEL_OPTIONS)(function)
    with contextlib.suppress(AttributeError):
        dispatcher._cache = _Cache(dispatcher._cache, function.__qualname__)
    return dispatcher


def jit_callback(function: Callable[..., Any], digest: str, signature: Any) -> Any:
    """A C function, which has an `address` for as long as it lives. It is kept on disk as a kernel is."""
    function.__qualname__ = f"{function.__name__}_{digest}"
    options = {name: value for name, value in _KERNEL_OPTIONS.items() if name != "no_cfunc_wrapper"}
    try:
        from numba.core.ccallback import CFunc

        callback: Any = CFunc(function, (signature.args, signature.return_type), {}, options)
        callback.enable_caching()
        callback._cache = _Cache(callback._cache, function.__qualname__)
        compile_or_load = callback.compile
    except (ImportError, AttributeError, TypeError, RuntimeError, OSError):
        return numba.cfunc(signature, **options)(function)
    compile_or_load()
    return callback


def entry_point(dispatcher: Any, *kinds: type) -> Any:
    """The dispatcher's code for arguments of `kinds`, which is called without a look at their types."""
    compile_for = getattr(dispatcher, "compile", None)
    entry = compile_for(tuple(numba.typeof(kind()) for kind in kinds)) if compile_for else None
    return entry if callable(entry) else dispatcher


class _Cache:
    """Wraps a dispatcher's cache, so that whatever goes wrong in it only means compiling."""

    def __init__(self, inner: Any, name: str) -> None:
        self._inner, self._load, self._save = inner, inner.load_overload, inner.save_overload
        inner._cache_file = _Files(Path(inner.cache_path), name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba readies its whole compiler before it reads its cache. That is half of a warm start, and kernels
        without its runtime need none of it. A kernel that is not in the cache readies it as it compiles.
        """
        try:
            if "_nrt" in _KERNEL_OPTIONS:
                context.refresh = lambda: None  # the caller holds Numba's compiler lock
            return self._load(signature, context)
        except Exception:
            return None
        finally:
            vars(context).pop("refresh", None)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            self._save(signature, result)


class _Files:
    """A file for each compilation, named for all that went into it, and checked as it is read.

    Numba's own files go stale with a source's date, so with every fresh install. They also rely on an index,
    which points at another CPU's code if the disk fills between the two writes.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def _path(self, key: Any) -> Path:
        """`key` holds the signature and the CPU."""
        recipe = repr((key, numba.__version__, sys.implementation.cache_tag, _HELPER_OPTIONS))
        return self._folder / f"{self._name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.kernel"

    def load(self, key: Any) -> Any:
        content = self._path(key).read_bytes()
        checksum, payload = content[:32], content[32:]
        return pickle.loads(payload) if hashlib.sha256(payload).digest() == checksum else None

    def save(self, key: Any, compiled: Any) -> None:
        payload, path = pickle.dumps(compiled), self._path(key)
        partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
        try:
            partial.write_bytes(hashlib.sha256(payload).digest() + payload)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
