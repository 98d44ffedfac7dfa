"""NVRTC and nvcc compile the sources, and the machine code is what a fast copy needs."""

import ctypes
import importlib.metadata
import re
import shutil
import subprocess
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest

from gpureplay_kernels import images, layout
from gpureplay_kernels.cupy import launch, program, ring, table
from gpureplay_kernels.gpu import geometry, offsets
from tests.kernels.machine_code import disassemble

pytestmark = [pytest.mark.slow, pytest.mark.needs("cpu")]

FILES = sorted(set(program.FILES.values()))
COPIES = ("add.cu", "scatter.cu", "fetch.cu", "gather.cu", "gather_images.cu", "read_rows.cu", "table.cu")


class Nvrtc12:
    """CUDA 12's library behind the calls of CuPy's binding, which can load only one version."""

    NVRTCError = RuntimeError

    def __init__(self):
        wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
        self.library = ctypes.CDLL(str(wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))

    def _call(self, name, *arguments):
        if status := getattr(self.library, f"nvrtc{name}")(*arguments):
            raise RuntimeError(f"nvrtc{name} returned {status}")

    def _output(self, name, handle):
        size = ctypes.c_size_t()
        self._call(f"Get{name}Size", handle, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"Get{name}", handle, output)
        return output.raw

    def createProgram(self, source, name, headers, names):
        handle, strings = ctypes.c_void_p(), ctypes.c_char_p * len(names)
        arguments = source.encode(), name.encode(), len(names), strings(*headers), strings(*names)
        self._call("CreateProgram", ctypes.byref(handle), *arguments)
        return handle

    def compileProgram(self, handle, options):
        self._call("CompileProgram", handle, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))

    def getCUBIN(self, handle):
        return self._output("CUBIN", handle)

    def getPTX(self, handle):
        return self._output("PTX", handle)

    def getProgramLog(self, handle):
        return self._output("ProgramLog", handle).decode()

    def destroyProgram(self, handle):
        self._call("DestroyProgram", ctypes.byref(handle))


@cache
def build(file, arch, carried):
    """The backend's own compilation, with ptxas's report and the PTX. CUDA 13 has no sm_70."""
    nvrtc, built = Nvrtc12() if arch == "sm_70" else program._cuda().nvrtc, SimpleNamespace()

    def compile_and_report(handle, options):
        nvrtc.compileProgram(handle, [*options, "--ptxas-options=--verbose", "--no-cache"])
        built.report, built.ptx = nvrtc.getProgramLog(handle), nvrtc.getPTX(handle).decode()

    spy = mock.Mock(wraps=nvrtc, compileProgram=compile_and_report, NVRTCError=nvrtc.NVRTCError)
    with mock.patch.object(program, "_cuda", lambda: SimpleNamespace(nvrtc=spy)):
        built.cubin = program.compile_file(file, arch, carried)
    return built


@pytest.mark.parametrize(
    ("file", "arch", "carried"),
    [(file, arch, launch.FEW_COLUMNS) for arch in ("sm_70", "sm_75", "sm_90") for file in FILES]
    + [
        (file, "sm_75", launch.MANY_COLUMNS)
        for file in ("add.cu", "compare.cu", "scatter.cu", "fetch.cu", "gather.cu", "gather_images.cu")
    ]
    + [("read_rows.cu", "sm_75", geometry.MOST_READ_COLUMNS)],
)
def test_every_kernel_compiles_without_spills_and_copies_128_bit_words(file, arch, carried):
    built = build(file, arch, carried)
    kernels = re.findall(rf"entry function '(\w+)' for '{arch}'", built.report)
    assert set(kernels) == {name for name, own in program.FILES.items() if own == file}
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", built.report)) == {"0"}
    loads, stores = (len(re.findall(rf"\b{op}\.global\.v2\.[ub]64", built.ptx)) for op in ("ld", "st"))
    assert loads >= 4 or file not in (*COPIES, "compare.cu", "link.cu")
    assert stores >= 4 or file not in COPIES


@pytest.mark.parametrize("file", ["add.cu", "scatter.cu", "fetch.cu", "gather.cu", "gather_images.cu", "read_rows.cu"])
def test_the_words_stay_whole_in_machine_code(file):
    code = disassemble(build(file, "sm_90", launch.FEW_COLUMNS).cubin + b"\0")  # CuPy leaves off the last byte
    assert min(code.count("LDG", ".128"), code.count("STG", ".128")) >= 4


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)cannot compile gather\.cu for sm_75.*copy\.cuh"):
        program.compile_file("gather.cu", "sm_75", -1)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_nvcc_accepts_the_sources_as_they_are(tmp_path):
    everything = tmp_path / "everything.cu"  # one run for all; NVRTC compiles each file alone
    everything.write_text("".join(f'#include "{program.SOURCES / file}"\n' for file in FILES))
    subprocess.run(["nvcc", "--ptx", "-Werror=all-warnings", everything], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), None), ((7, 5), "sm_75"), ((8, 3), "compute_80")])
def test_a_gpu_gets_its_machine_code_or_ptx_for_an_older_one(capability, expected):
    with mock.patch.object(program._cuda().nvrtc, "getSupportedArchs", lambda: (75, 80, 90)):
        assert program.target_for(capability) == expected


@pytest.mark.parametrize("file", FILES)
def test_every_kernel_waits_its_turn_before_it_touches_memory(file):
    assert disassemble(build(file, "sm_90", launch.FEW_COLUMNS).cubin + b"\0").waits_first


def test_the_constants_of_the_sources_are_pythons():
    text = (program.SOURCES / "constants.cuh").read_text()
    sections = re.findall(r"// As in (.*)\n((?:constexpr .*\n)+)", text)
    modules = {"layout.py": layout, "geometry.py": geometry, "launch.py": launch, "table.py": table, "ring.py": ring}
    modules |= {"images.py": images, "offsets.py": offsets}
    assert len(sections) == 5
    for files, lines in sections:
        known = {k: v for file in re.findall(r"\w+\.py", files) for k, v in vars(modules[file]).items()}
        found = {name: int(value, 0) for name, value in re.findall(r"(\w+) = (-?\w+)", lines)}
        assert found == {name: known[name] for name in found}
