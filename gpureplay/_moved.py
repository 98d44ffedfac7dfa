"""Released pickles name classes by the modules that then held them. Those that have moved are found from here."""

import importlib
import sys
from types import ModuleType
from typing import Any

# For each old module, where its classes are now, and the present name of each.
MOVED = {
    "gpureplay._buffer.pickling": ("gpureplay._saving.pickling", {"Arrival": "PickleReader", "receive": "receive"}),
    "gpureplay._sb3_steps": ("gpureplay.sb3._steps", {"Observations": "Observations", "Format": "Format"}),
    "gpureplay._gymnasium_recorder": ("gpureplay.gymnasium._recorder", {"Recorder": "Recorder"}),
    "gpureplay._gymnasium_spaces": ("gpureplay.gymnasium._spaces", {"Values": "Values"}),
}


class _Forwarder(ModuleType):
    """It imports the new module only when a class is asked for, since that imports an optional library."""

    def __getattr__(self, name: str) -> Any:
        module, names = MOVED[self.__name__]
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module), names[name])


sys.modules.update({name: _Forwarder(name) for name in MOVED})
