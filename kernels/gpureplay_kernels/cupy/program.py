"""Compiles and loads the kernels. The only module of the backend that calls CuPy.

It uses CuPy's NVRTC binding rather than RawModule, which needs the CUDA toolkit's headers to be installed
and flushes subnormal floats to zero.
"""

import ctypes
import importlib
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..builds import release
from ..gpu import driver

SOURCES = Path(__file__).parent
# The file of each kernel. A file is compiled when one of its kernels is first launched.
FILES = {
    **{name: f"{name}.cu" for name in ("add", "compare", "link", "place", "scatter")},
    **{name: f"{name}.cu" for name in ("read_rows", "fetch", "gather", "gather_images", "list_episodes")},
    **dict.fromkeys(("set_priorities", "refresh", "repair", "keep_last", "find"), "tree.cu"),
    **dict.fromkeys(("pick", "pick_distinct"), "among.cu"),
    **dict.fromkeys(("draw", "fold_minima"), "draw.cu"),
    **dict.fromkeys(("number_episodes", "episode_bounds", "choose_goals"), "episodes.cu"),
    **dict.fromkeys(("scatter_slots", "gather_slots", "point"), "table.cu"),
}


@cache
def _cuda() -> Any:
    cupy = importlib.import_module("cupy")
    if release(cupy.__version__) < (14,):
        _load_torchs_nvrtc()
    return cupy.cuda


def _load_torchs_nvrtc() -> None:
    """CuPy 13 asks for NVRTC by name alone, which finds the one that torch brought only once it is loaded.

    On Windows, importing torch loads it.
    """
    package, major = Path(torch.__file__).parent, release(torch.version.cuda)[0]
    for folder in (package / "lib", *package.parent.glob("nvidia/*/lib")):
        for name in (f"libnvrtc-builtins.so.{major}*", f"libnvrtc.so.{major}*"):
            for library in folder.glob(name):
                ctypes.CDLL(str(library))


def require_driver() -> None:
    """Raises if CuPy cannot be imported, or the driver is too old for it."""
    _cuda().runtime.getDeviceCount()


def target_for(capability: tuple[int, int]) -> str | None:
    """What NVRTC should make for a GPU: its machine code, else PTX for an older one, else None."""
    own = 10 * capability[0] + capability[1]
    nearest = max((arch for arch in _cuda().nvrtc.getSupportedArchs() if arch <= own), default=None)
    return None if nearest is None else f"sm_{own}" if nearest == own else f"compute_{nearest}"


def compile_file(file: str, target: str, carried: int) -> bytes:
    """A cubin or PTX, whose copies take `carried` addresses among their arguments."""
    nvrtc, headers = _cuda().nvrtc, sorted(SOURCES.glob("*.cuh"))
    texts, names = [path.read_bytes() for path in headers], [path.name.encode() for path in headers]
    program = nvrtc.createProgram((SOURCES / file).read_text("utf-8"), file, texts, names)
    try:
        nvrtc.compileProgram(program, ["--std=c++17", f"--gpu-architecture={target}", f"-DCARRIED={carried}"])
        image: bytes = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return image
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC cannot compile {file} for {target}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


@cache
def _module(file: str, device: torch.device, carried: int) -> Any:
    """Never unloaded, since a captured graph may point into it."""
    target = target_for(torch.cuda.get_device_capability(device))
    assert target is not None, "the backend is not chosen for such a GPU"
    module = _cuda().Module()
    module.load(compile_file(file, target, carried))
    return module


def load(name: str, device: torch.device, carried: int) -> int:
    """The kernel's handle."""
    with driver.selected(device):
        handle: int = _module(FILES[name], device, carried).get_function(name).ptr
    return handle
