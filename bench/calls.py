"""The call that is timed for a case: the same composition for every contender."""

import itertools
from collections.abc import Callable

import torch

from bench.contenders.base import Batch, Contender
from bench.data import next_steps
from bench.graphs import capture
from bench.sac import TrainingStep
from bench.workloads import FRESH, GRAPH, Case, Op


def make_call(contender: Contender, case: Case, variant: str) -> Callable[[], object]:
    """Returns the case's operation, warm: compiled, allocated and, for a graph, captured."""
    call = _compose(contender, case, variant)
    for _ in range(3):
        call()
    contender.wait()
    return capture(call, contender.device) if variant == GRAPH and case.op is not Op.TRAIN else call


def _compose(contender: Contender, case: Case, variant: str) -> Callable[[], object]:
    if case.op is Op.ADD:
        return _add(contender, variant)
    if case.images:
        return contender.image_sampler(case.batch, variant, case.images)
    if case.op is Op.TRAIN:  # It captures a part of itself.
        return TrainingStep(contender, _add(contender, FRESH), contender.sampler(case.batch, FRESH), variant == GRAPH)
    sample = contender.sampler(case.batch, variant)
    if case.op in (Op.SAMPLE_UPDATE, Op.CYCLE):
        sample = _then_update(contender, sample, case.batch)
    if case.op in (Op.SAMPLE, Op.SAMPLE_UPDATE):
        return sample
    add = _add(contender, variant)

    def add_and_sample() -> Batch:
        add()
        return sample()

    return add_and_sample


def _add(contender: Contender, variant: str) -> Callable[[], object]:
    steps = itertools.cycle([contender.stage(s) for s in next_steps(contender.workload, contender.device)])
    add = contender.adder(variant)
    return lambda: add(next(steps))


def _then_update(contender: Contender, sample: Callable[[], Batch], size: int) -> Callable[[], Batch]:
    update = contender.updater(torch.linspace(0.1, 2, size, device=contender.device))
    extras = ("weights", "discounts") if contender.workload.n_step > 1 else ("weights",)

    def sample_and_update() -> Batch:
        batch = sample()
        for name in extras:  # A learner reads them, which may cost a wrapper.
            contender.extra(batch, name)
        update(batch)
        return batch

    return sample_and_update
