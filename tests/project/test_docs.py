"""The manual's code and the docstrings' examples run, and links lead somewhere."""

import doctest
import importlib
import re

import pytest
import torch

from tests.manual import BLOCKS, PAGES, run_block
from tests.project import test_recipes, test_recipes_chunks, test_recipes_sampling

# The tests of recipes, examples, adapters and GPUs run these. Every other block checks itself, and runs here.
PAGES_RUN_ELSEWHERE = {"actors", "gymnasium", "offline-data", "sb3", "torchrl", "tutorial"}
RUN_ELSEWHERE = {
    *(test_recipes.CHECKS | test_recipes_chunks.CHECKS | test_recipes_sampling.CHECKS),
    ("README", "gpureplay"),
    ("concurrency", "Data-parallel training"),
    ("gpu", "Training on a GPU"),
}
OWN = [
    pytest.param(page, heading, marks=[pytest.mark.slow] * (heading == "torch.compile"))
    for page, blocks in BLOCKS.items()
    for heading in blocks
    if page not in PAGES_RUN_ELSEWHERE and (page, heading) not in RUN_ELSEWHERE
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize(("page", "heading"), [*OWN, ("offline-data", "Offline data")])
def test_a_block_passes_its_own_assertions(target, page, heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in BLOCKS[page][heading]
    run_block(target, page, heading, tmp_path)


def test_the_readme_trains(target, tmp_path):
    names = run_block(target, "README", "gpureplay", tmp_path)
    buffer, batch = names["buffer"], names["batch"]
    assert len(buffer) == 800 and names["loss"].isfinite()
    assert buffer.priorities(batch.ids).tolist() == names["td"].abs().tolist()


@pytest.mark.slow
@pytest.mark.needs("speed")
def test_each_agent_of_the_tutorial_learns():
    names, threads = {}, torch.get_num_threads()
    exec("\n".join(BLOCKS["tutorial"].values()), names)
    torch.set_num_threads(threads)
    # DQN's runs differ between processors, and a few peak just below the goal. A random policy scores 22.
    assert min(names[f"{kind}_score"] for kind in ("plain", "n_step", "prioritized", "captured")) > 150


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
