"""Turns the options for image observations into those of the buffer inside."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from .._inputs.arguments import whole_number
from .._options import Name, Path
from .._read_options import Image
from .._schema.names import as_paths

_BOTH = ("obs", "next_obs")
_SB3S_NAMES = {"observations": "obs", "next_observations": "next_obs", "actions": "action"}


def _leaves(space: spaces.Space[Any]) -> dict[Path, Any]:
    return {(key,): leaf for key, leaf in space.spaces.items()} if isinstance(space, spaces.Dict) else {(): space}


def shifted_images(space: spaces.Space[Any], shift: Any) -> dict[Name, Image] | None:
    """Images keep their dtype: SB3's policies divide them by 255 themselves."""
    if not (shift := whole_number("shift", shift, 0)):
        return None
    leaves = _leaves(space)
    images = {path: leaf for path, leaf in leaves.items() if is_image_space(leaf)}
    if not images:  # they may be scaled already, as for `normalize_images=False` or under VecNormalize
        images = {
            path: leaf
            for path, leaf in leaves.items()
            if is_image_space(leaf, normalized_image=True) and (leaf.dtype.kind == "f" or leaf.dtype == "uint8")
        }
    if not images:
        raise ValueError(f"shift moves images, which are Boxes of uint8 or floats with 3 axes, and {space} has none")
    return {
        (name, *path): Image(shift=shift, channels_last=not is_image_space_channels_first(leaf))
        for path, leaf in images.items()
        for name in _BOTH
    }


def offloaded_fields(space: spaces.Space[Any], offload: Any) -> list[Path]:
    """True stands for the observations, and a key of a Dict for its entries in both."""
    if offload is None or isinstance(offload, bool):
        return [(name,) for name in _BOTH] if offload else []
    leaves = _leaves(space)
    known: set[Path] = {(name,) for name in (*_BOTH, "action", "reward", "dones")}
    known |= {(name, *path) for name in _BOTH for path in leaves}
    fields: list[Path] = []
    for path in as_paths("offload", offload):
        if (field := (_SB3S_NAMES.get(str(path[0]), path[0]), *path[1:])) in known:
            fields.append(field)
        elif path in leaves:
            fields += [(name, *path) for name in _BOTH]
        else:
            names = [*_BOTH, "action", *(key for leaf in leaves for key in leaf)]
            raise ValueError(f"offload takes True, or a list of the names {names}, got {offload!r}")
    return fields
