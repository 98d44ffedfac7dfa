"""The types of the arguments that public calls share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

from ._options import Name
from ._read_options import Image

# At run time a CuPy array, or any other with DLPack or `__array__`, does as well as these.
Values: TypeAlias = Tensor | NDArray[Any] | Sequence[Any] | float
Ids: TypeAlias = Tensor | NDArray[Any] | Sequence[Any] | int
Envs: TypeAlias = int | range | None
BatchSize: TypeAlias = int | tuple[int, ...]
Device: TypeAlias = torch.device | str | int | None
Names: TypeAlias = Iterable[Name]
Images: TypeAlias = Mapping[Name, Image] | Mapping[str, Image]
TimeOffsets: TypeAlias = Mapping[Name, Any] | Mapping[str, Any]  # Each is an integer, or a sequence of them.
