"""Reads the machine code that NVIDIA's assembler makes of a kernel, with the tools that Triton brings."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import triton


@dataclass
class MachineCode:
    stack_bytes: int
    accesses: Counter  # It counts the loads and stores by their full names, such as LDG.E.128.
    waits_first: bool  # It waits for the kernel ahead before any access to global memory.

    @property
    def spills(self):
        return self.stack_bytes > 0 or any(name.startswith(("LDL", "STL")) for name in self.accesses)

    def count(self, operation, width=""):
        return sum(n for name, n in self.accesses.items() if name.startswith(operation) and width in name)


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stack_bytes = max(map(int, re.findall(r"STACK:(\d+)", listing)))
    accesses = Counter(re.findall(r"\b(?:LDG|STG|LDL|STL)[.\w]*", listing))
    # ACQBULK is what griddepcontrol.wait becomes.
    firsts = [re.search(r"\b(ACQBULK|LDG?|STG?|ATOMG?|REDG?)[. ]", code) for code in listing.split("Function : ")[1:]]
    return MachineCode(stack_bytes, accesses, all(first[1] == "ACQBULK" for first in firsts))


def assemble(launch):
    """What a card would run for a Triton kernel of the simulator, whose first line is the assembler's command."""
    assembler, *options = launch.ptx.partition("\n")[0].removeprefix("// ").split()
    # The cache that holds this line may have been filled by another installation.
    assembler = Path(triton.__file__).parent / "backends/nvidia/bin" / Path(assembler).name
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(launch.ptx)
        subprocess.run([assembler, *options, source, "-o", cubin], capture_output=True, check=True)
        return disassemble(cubin.read_bytes())
