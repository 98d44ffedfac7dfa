"""Runs the blocks of a page of recipes."""

import runpy

import pytest
import torch


def run_recipe(target, source, folder):
    """The names that the block leaves behind. It runs from a file, since spawned workers import it."""
    if target.is_slow:
        pytest.skip("recipes take the default backend")
    script = folder / "recipe.py"
    script.write_text(source)
    torch.manual_seed(0)
    return runpy.run_path(str(script), run_name="__main__")
