"""The Python blocks of the README and docs/, and a way to run one."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    """The page's Python blocks by their headings. No heading has two."""
    blocks, heading = {}, None
    for title, language, code in re.findall(r"^#+ ([^\n]+)|^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        heading = title or heading
        if language == "python":
            assert heading not in blocks, heading
            blocks[heading] = code
    return blocks


BLOCKS = {page.stem: blocks_of(page) for page in PAGES}


def run_block(target, page, heading, folder):
    """The names that the block leaves behind. It runs from a file, since spawned workers import it."""
    if target.is_slow:
        pytest.skip("the manual takes the default backend")
    script = folder / "recipe.py"
    script.write_text(BLOCKS[page][heading])
    torch.manual_seed(0)
    return runpy.run_path(str(script), run_name="__main__")
