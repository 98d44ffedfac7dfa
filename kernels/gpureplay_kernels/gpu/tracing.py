"""Imported only in a trace of torch.compile, since the decorator imports the compiler."""

import torch

from .spares import Spares


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, misc, unused-ignore]
def note_traced_attribute() -> bool:
    """The compiler runs this for real as it traces, and leaves it out of the graph."""
    Spares.any_traced = True
    return True
