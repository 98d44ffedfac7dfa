"""Launches whose arguments are given by name. A kernel's own declaration is the only list of them."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .driver import Kernel

COLUMNS, TENSOR, NUMBER = range(3)
Packed = tuple[Kernel, int, bytes]  # a kernel, its programs and its words


class Parameter(NamedTuple):
    name: str
    kind: int  # COLUMNS is a sequence of tensors, one for each column; a TENSOR may be None


class Launcher(ABC):
    """Runs one kernel on torch's current stream.

    `parameters` are those that change from launch to launch: at most one of COLUMNS, then tensors, then
    numbers. The rest were fixed when the backend made the launcher.
    """

    run: Callable[..., Kernel | None]  # the call itself, for paths on which every frame counts
    words_by_name: Callable[..., list[Any]]

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        kinds = [parameter.kind for parameter in parameters]
        assert kinds == sorted(kinds), parameters
        columns, tensors, numbers = ("".join(f"{p.name}," for p in parameters if p.kind == kind) for kind in range(3))
        names, grouped = columns + tensors + numbers, f"{columns or '(),'} ({tensors}), ({numbers})"
        scope = {"own": weakref.proxy(self)}  # a cycle would keep a dropped buffer's memory
        # Written out for each kernel, since sorting keywords at each call would add a fifth to the time of an add.
        self.run = eval(f"lambda programs, *, {names}: own.launch(programs, {grouped})", scope)
        self.words_by_name = eval(f"lambda *, {names}: own.words({grouped})", scope)

    def __call__(self, programs: int, **arguments: Any) -> Kernel | None:
        return self.run(programs, **arguments)

    @abstractmethod
    def words(self, columns: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]) -> list[int]:
        """The arguments as the driver takes them: each tensor's `data_ptr()`, and the numbers."""

    @abstractmethod
    def launch(
        self, programs: int, columns: Sequence[Any], tensors: Sequence[Any], numbers: Sequence[int]
    ) -> Kernel | None:
        """Returns the driver's kernel, if launching that with `words` was all that it took."""


class Late(NamedTuple):
    """Stands for the value at this place among those that each call of a `BoundLaunch` brings."""

    place: int

    def data_ptr(self) -> "Late":
        """So that it keeps its place among a launcher's `words`."""
        return self


class BoundLaunch:
    """A launch with every argument settled but the `Late` ones, which go straight to the driver.

    From call to call a late tensor must keep its dtype, and a late column must stay aligned to 16 bytes.
    """

    def __init__(self, launcher: Launcher, programs: int, **arguments: Any) -> None:
        self._launcher, self._programs, self._arguments = launcher, programs, arguments
        self._kernel: Kernel | None = None  # known once the launcher has made the first launch
        self._settled: list[int] = []
        self._pick: Callable[[list[int]], Sequence[int]] | None = None

    @property
    def is_direct(self) -> bool:
        return self._kernel is not None

    def __call__(self, values: Sequence[Any], words: list[int]) -> Packed | None:
        """`words` are the late `values` again, each tensor as its address. Returns what went straight to the driver."""
        if self._kernel is None:
            arguments = {name: _resolved(argument, values) for name, argument in self._arguments.items()}
            self._kernel = self._launcher(self._programs, **arguments)
            return None
        packed = self._kernel.pack(*(self._pick or self._find_places())(self._settled + words))
        self._kernel.launch(self._programs, packed)
        return self._kernel, self._programs, packed

    def _find_places(self) -> Callable[[list[int]], Sequence[int]]:
        self._settled = settled = self._launcher.words_by_name(**self._arguments)
        places = [len(settled) + word.place if type(word) is Late else at for at, word in enumerate(settled)]
        self._pick = itemgetter(*places)
        return self._pick


def _resolved(argument: Any, values: Sequence[Any]) -> Any:
    if type(argument) is list:
        return [_resolved(item, values) for item in argument]
    return values[argument.place] if type(argument) is Late else argument
