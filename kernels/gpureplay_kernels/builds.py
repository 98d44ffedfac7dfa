"""Which builds of torch and CuPy a machine needs, in the words that errors and `python -m gpureplay` use."""

import re
import sys

import numpy as np
import torch

_PICKER = "https://pytorch.org/get-started"


def release(version: object) -> tuple[int, ...]:
    """The major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def why_no_gpu() -> str:
    if torch.version.cuda or torch.version.hip:
        cause = "torch finds no GPU, or no driver for one"
        older = "its CUDA 13 needs driver 580 or later, and an older one needs torch's CUDA 12 build"
        return f"{cause} ({older})" if release(torch.version.cuda)[:1] == (13,) else cause
    if sys.platform == "win32":
        return f"PyPI's torch is CPU-only on Windows (uninstall it, then install a CUDA build from {_PICKER})"
    return "this torch is built without CUDA"


def torch_obstacle(device: torch.device) -> str | None:
    """Why torch's own kernels cannot run on a GPU that it finds. No backend does without them."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    built = torch.cuda.get_arch_list()  # such as sm_90a, or compute_90 for PTX, which later GPUs can compile
    numbers = [release(name)[0] for name in built]
    problem = f"torch {torch.__version__} has no code for compute capability {major}.{minor}"
    if numbers and 10 * major + minor < min(numbers):
        pypi = ', or pip install "torch<2.11"' if major == 7 and sys.platform == "linux" else ""
        return f"{problem} (install the CUDA 12.6 build of torch 2.14 or earlier from {_PICKER}{pypi})"
    if numbers and major > max(numbers) // 10 and not any(name.startswith("compute") for name in built):
        return f"{problem} (install a build for a later CUDA from {_PICKER})"
    return None


def cupy_install(capability: tuple[int, int]) -> str:
    """The CuPy that matches torch finds the NVRTC that torch brought. CUDA 13 dropped GPUs before 7.5."""
    cuda = min(release(torch.version.cuda)[0], 12 if capability < (7, 5) else 13)
    if release(np.__version__) < (2,):  # CuPy 14 would replace it
        return f'pip install "cupy-cuda{cuda}x<14" "numpy<2"'
    return f"pip install cupy-cuda{cuda}x" + (f", or gpureplay[cuda{cuda}]" if cuda >= 12 else "")
