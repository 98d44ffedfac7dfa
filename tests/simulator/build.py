"""Builds the simulator against the torch that is installed, and gives the environment in which Python has its GPUs."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / ".cache" / "simulator"
FLAGS = ("-std=c++20", "-fPIC", "-fno-strict-aliasing", "-fno-semantic-interposition", "-ffp-contract=off", "-Wall")

# The interpreter's loops over a warp's lanes become vector instructions.
INTERPRETER_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-frounding-math",
    *["-march=x86-64-v3"] * (platform.machine() == "x86_64"),
)


def _folder_of(package):
    """Found without importing it, which would take seconds."""
    spec = importlib.util.find_spec(package)
    return Path(spec.submodule_search_locations[0]) if spec else None


def _cuda_headers():
    """Those of the runtime that torch brought. They lack the compiler's `crt`, which Triton has."""
    runtime = [header.parent for header in _folder_of("torch").parent.glob("nvidia/*/include/cuda_runtime_api.h")]
    return runtime and [runtime[0], _folder_of("triton") / "backends/nvidia/include"]


def obstacle():
    """Why the simulator cannot start here, or None if it can."""
    if sys.platform != "linux":
        return "it runs on Linux only"
    if not (_folder_of("torch") / "lib/libtorch_cuda.so").exists():
        return "this torch is built without CUDA"
    if not _folder_of("triton") or not _cuda_headers():
        return "it needs the CUDA headers that come with PyPI's torch and Triton"
    return None if shutil.which("g++") else "it needs g++"


def _compile(source, folder, options):
    """Each object is kept under a hash of its text with all that it includes."""
    command = ["g++", *FLAGS, *(f"-isystem{headers}" for headers in _cuda_headers()), *options]
    text = subprocess.run([*command, "-E", "-P", source], stdout=subprocess.PIPE, check=True).stdout
    target = CACHE / "objects" / f"{source.stem}-{hashlib.sha256(text + repr(options).encode()).hexdigest()[:16]}.o"
    if not target.exists():
        subprocess.run([*command, "-c", source, "-o", folder / target.name], check=True)
        os.replace(folder / target.name, target)
    return target


def _build(folder):
    import torch

    library = _folder_of("torch") / "lib"
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    options = {HERE / "operators.cpp": ("-O1", abi, f"-isystem{library.parent / 'include'}")}
    options |= dict.fromkeys(sorted(HERE.glob("ptx/*.cpp")), (*INTERPRETER_FLAGS, abi))
    options |= dict.fromkeys(sorted(HERE.glob("device/*.cpp")), ("-O1", abi))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        operators, *device = pool.map(lambda source: _compile(source, folder, options[source]), options)
    driver = folder / "libcuda.so.1"
    subprocess.run(["g++", "-shared", f"-Wl,-soname,{driver.name}", *device, "-o", driver], check=True)
    libraries = [f"-L{library}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    subprocess.run(["g++", "-shared", operators, driver, *libraries, "-o", folder / "operators.so"], check=True)
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to(driver.name)


def built():
    """The folder with the libraries for these sources and this torch. The first call builds them, in about a minute."""
    sources = sorted(path for pattern in ("*.cpp", "*.h", "build.py") for path in HERE.rglob(pattern))
    recipe = b"".join(path.read_bytes() for path in sources) + importlib.metadata.version("torch").encode()
    folder = CACHE / hashlib.sha256(recipe).hexdigest()[:16]
    for needed in (folder, CACHE / "objects"):
        needed.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so").exists():
            _build(folder)
    return folder


def environment(capabilities):
    """The variables under which a new Python has a simulated GPU of each compute capability, such as 90."""
    folder, site = built(), HERE / "site"
    search = [site, *filter(None, [os.environ.get("PYTHONPATH")]), ROOT, ROOT / "kernels"]
    variables = {
        "SIMULATED_GPUS": " ".join(map(str, capabilities)),
        "SIMULATOR_BUILD": folder,
        "SIMULATOR_TRITON_TOOLS": _folder_of("triton") / "backends/nvidia/bin",
        "LD_PRELOAD": folder / "libcuda.so.1",
        "PYTHONPATH": os.pathsep.join(map(str, search)),
        "TRITON_LIBCUDA_PATH": folder,
        "TRITON_PTXAS_PATH": site / "ptxas",
        "TRITON_PTXAS_BLACKWELL_PATH": site / "ptxas-blackwell",
        # These caches hold PTX where a card needs machine code, so no real run may find them.
        "TRITON_CACHE_DIR": CACHE / "triton",
        "TORCHINDUCTOR_CACHE_DIR": CACHE / "inductor",
    }
    return os.environ | {name: str(value) for name, value in variables.items()}
