"""The README's code, the reference's code and the docstrings' examples run, and links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


def test_the_readme_trains():
    names = run_blocks("README.md")
    buffer, batch = names["buffer"], names["batch"]
    assert len(buffer) == 800 and names["loss"].isfinite()
    assert buffer.priorities(batch.ids).tolist() == names["td"].abs().tolist()


def test_the_reference_example_runs():
    assert run_blocks("docs/replay-buffer.md")["batch"].steps.tolist() == [2, 2]


def test_the_pixel_example_runs():
    assert run_blocks("docs/pixels.md")["batch"]["next_obs"].is_floating_point()


def test_the_offsets_examples_run():
    assert run_blocks("docs/offsets.md")["batch"].valid["state"].all()


def test_the_hindsight_example_runs():
    batch = run_blocks("docs/choosing.md")["batch"]
    assert batch["reward"].tolist() == [0 if row == 9 else -1 for row in batch.ids.tolist()]


@pytest.mark.parametrize("module", ["_feed", "_mix", "_options", "_read_options", "_replay", "_sequence", "_pool"])
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(f"gpureplay.{module}"))
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path


def test_the_example_of_episode_boundaries_runs():
    assert run_blocks("docs/episodes.md")["batch"].steps.tolist() == [2]
