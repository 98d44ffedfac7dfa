"""What three real processes do with `Sharded`, over gloo on loopback. test_sharded.py judges the results.

`python -m tests.distributed.ranks FOLDER` forks the ranks, which write what each scenario returned into FOLDER.
"""

import collections
import datetime
import multiprocessing
import os
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from gpureplay import Field, Frames, Prioritized, ReplayBuffer, SequenceBuffer
from gpureplay.distributed import Sharded
from tests.concurrency import PATIENCE

RANKS, BETA, ALPHA = 3, 0.7, 0.5
SIZES = (60, 6, 0)  # of the shards
KINDS = [(kind, normalize) for kind in ("rows", "windows") for normalize in (None, "batch", "buffer")]
State = collections.namedtuple("State", "h c")


def values_of(rank):
    """A shard's values, which are also its priorities."""
    return (1000.0 if rank else 1.0) + 3 * np.arange(SIZES[rank], dtype=np.float32)


def make(kind="rows", normalize=None, values=()):
    priority = normalize and Prioritized(ALPHA, eps=0, normalize=normalize)
    options = {"device": "cpu", "seed": 0, "priority": priority}
    buffer = ReplayBuffer(99, **options) if kind == "rows" else SequenceBuffer(99, 2, boundary="pad", **options)
    if len(values):
        buffer.extend({"x": values}, priorities=values if priority else None)
        buffer.end_episodes()
    return buffer


def outcome(call):
    try:
        return call()
    except Exception as error:
        return error


def weights(rank, folder):
    shards = {kind: Sharded(make(*kind, values_of(rank))) for kind in KINDS}
    return {kind: [sharded.sample(4, beta=BETA) for _ in range(5)] for kind, sharded in shards.items()}


def estimates(rank, folder):
    shards = {normalize: Sharded(make("rows", normalize, values_of(rank))) for normalize in (None, "batch", "buffer")}
    return {normalize: sharded.sample(40_000, beta=torch.tensor(BETA)) for normalize, sharded in shards.items()}


def episodes(rank, folder):
    """Rank 0 has one long episode, and rank 1 two short ones."""
    sharded = Sharded(make("rows", "batch", values_of(rank)))
    if rank == 1:
        sharded.add({"x": np.float32(7)})
    return sharded.sample(4, by="episode", uniform=True)


def offsets(rank, folder):
    return Sharded(make(values=values_of(rank))).sample(9, offsets={"x": [0, 1]}, pad="zero")


def unwritten(rank, folder):
    """Rank 1 writes first, and the others later."""
    sharded = Sharded(ReplayBuffer(8, device="cpu", frames=Frames(2, stacked=False)))
    step = {"obs": np.ones(3, np.uint8), "next_obs": np.ones(3, np.uint8), "state": State(1, 2.0), "terminated": False}
    results = [outcome(lambda: sharded.sample(2))]
    if rank == 1:
        sharded.add(step)
    batch = sharded.sample(2, gamma=0.5)
    results.append(pickle.loads(pickle.dumps(batch)))
    if rank != 1:
        sharded.add(step)
    results += [sharded.sample(2, gamma=0.5, out=batch) is batch, batch]
    sharded.clear()
    return [*results, outcome(lambda: sharded.sample(2))]


def emptied(rank, folder):
    """Rank 0 is cleared and rank 1 loses all priority, after both have drawn lighter rows than rank 2's."""
    sharded = Sharded(make("rows", "batch", [1.0 + 99 * (rank == 2)]))
    batch = sharded.sample(2)
    if rank == 0:
        sharded.clear()
    if rank == 1:
        sharded.update_priorities([0], [0.0])
    batch = sharded.sample(2, out=batch)
    sharded.check()
    return batch


def draws(rank, folder):
    def twice(sharded):
        return [sharded.sample(16).ids.tolist() for _ in range(2)]

    values = np.arange(50.0)
    sharded, wrapped_first = Sharded(make(values=values)), Sharded(make())
    wrapped_first.extend({"x": values})
    results = {"first": twice(sharded), "wrapped first": twice(wrapped_first)}
    sharded.save(folder / f"shard-{rank}")
    results["continued"] = twice(sharded)
    results["loaded"] = twice(Sharded(ReplayBuffer.load(folder / f"shard-{rank}", "cpu")))
    sharded.load_state_dict(ReplayBuffer.load(folder / "shard-1", "cpu").state_dict())
    return results | {"from rank 1": twice(sharded)}


def failures(rank, folder):
    """Rank 2 fails in each way, first while rank 1 needs a schema. Then all three succeed."""
    sharded = Sharded(make(values=[] if rank == 1 else [1.0]))
    mistakes = [{"batch_size": 0}, {"beta": -1}, {"among": [0]}, {"colour": 1}, {"out": {}}, {}]
    return [outcome(lambda m=m: sharded.sample(**{"batch_size": 2} | (m if rank == 2 else {}))) for m in mistakes]


def collectives(rank, folder):
    sharded, counts = Sharded(make("rows", "batch", values_of(rank))), []
    for _ in range(3):
        before = dist.group.WORLD._get_sequence_number_for_group()
        sharded.sample(2)
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


# How rank 2 differs: the options of its buffer, its step, and a word of the error.
STEP = {"x": np.zeros(2, np.float32)}
MISMATCHES = {
    "alpha": ({"priority": Prioritized(alpha=1)}, STEP, "alpha=1.0"),
    "eps": ({"priority": Prioritized(eps=1)}, STEP, "eps=1.0"),
    "normalize": ({"priority": Prioritized(normalize="buffer")}, STEP, "'buffer'"),
    "no priorities": ({"priority": None}, STEP, "priority=None"),
    "unwritten": ({"priority": None}, None, "priority=None"),
    "windows": ({"length": 1, "boundary": "pad"}, STEP, "windows of 1"),
    "name": ({}, {"y": STEP["x"]}, "y: float32[2]"),
    "more": ({}, STEP | {"y": 1}, "y: int64[]"),
    "shape": ({}, {"x": np.zeros(3, np.float32)}, "x: float32[3]"),
    "dtype": ({}, {"x": np.zeros(2, np.uint8)}, "x: uint8[2]"),
}


def mismatches(rank, folder):
    results = {}
    for case, (options, step, _) in MISMATCHES.items():
        options, step = (options, step) if rank == 2 else ({}, STEP)
        kind = SequenceBuffer if "length" in options else ReplayBuffer
        sharded = Sharded(kind(8, **{"device": "cpu", "priority": Prioritized()} | options))
        if step is not None and rank != 1:
            sharded.add(step)
        results[case] = [outcome(lambda: sharded.sample(2)) for _ in range(2)]  # noqa: B023
    return results


def variations(rank, folder):
    fields = {"x": Field(store=torch.float16)} if rank else None
    sharded = Sharded(ReplayBuffer(9 + rank, num_envs=1 + rank, fields=fields, device="cpu"))
    sharded.add({"x": 1.0, "y": 2} if rank else {"y": 2, "x": 1.0}, env=0)
    return sharded.sample(2)


def late_fields(rank, folder):
    sharded = Sharded(make())
    before = outcome(lambda: sharded.sample(2))
    sharded.add({"x" if rank else "y": 1})
    return before, outcome(lambda: sharded.sample(2))


def partly_uniform(rank, folder):
    sharded = Sharded(make("rows", "batch", [4.0]))
    return outcome(lambda: sharded.sample(2, uniform=rank == 1)), sharded.sample(2, uniform=True)


def partly_by_episode(rank, folder):
    sharded = Sharded(make("rows", "batch", [4.0]))
    return outcome(lambda: sharded.sample(2, uniform=True, by="episode" if rank == 1 else None))


def one_path(rank, folder):
    """The path is new, or holds the checkpoint of a buffer that was never a shard."""
    results = {}
    for case in ("new", "unsharded"):
        (path := folder / case / "replay").parent.mkdir(exist_ok=True)
        if case == "unsharded" and rank == 0:
            ReplayBuffer(8, device="cpu", seed=2**61).save(path)
        sharded = Sharded(make(values=[float(rank)]))
        sharded.reseed(5)
        dist.barrier()
        errors = [outcome(lambda: sharded.save(path)) for _ in range(2)]  # noqa: B023
        dist.barrier()
        results[case] = errors, ReplayBuffer.load(path, "cpu").get([0])["x"].tolist(), os.listdir(path.parent)
    return results


def subgroup(rank, folder):
    group = dist.new_group([1, 2])
    return outcome(lambda: Sharded(make(values=[1.0] * (rank == 2)), group).sample(2))


def stalled(rank, folder):
    """Rank 2 is alive, but does not come."""
    group = dist.new_group()
    sharded = Sharded(make(values=[1.0]), group)
    sharded.sample(2)
    group._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=0.3))
    result = None if rank == 2 else outcome(lambda: sharded.sample(2))
    dist.barrier()
    return result


def dead(rank, folder):
    sharded = Sharded(make(values=[1.0]))
    sharded.sample(2)
    dist.barrier(dist.new_group())
    if rank == 2:
        os._exit(0)
    return outcome(lambda: sharded.sample(2))


SCENARIOS = [weights, estimates, episodes, unwritten, emptied, draws, failures, collectives, mismatches, variations]
SCENARIOS += [offsets, late_fields, partly_uniform, partly_by_episode, one_path, subgroup, stalled, dead]


def run(rank, folder):
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=RANKS, rank=rank)
    warnings.simplefilter("error", RuntimeWarning)
    for scenario in SCENARIOS:
        (folder / f"{scenario.__name__}-{rank}").write_bytes(pickle.dumps(scenario(rank, folder)))


def main(folder):
    make(values=[1.0]).sample(1)  # loads the kernels once for all ranks
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    from tests.distributed import ranks

    ranks.main(Path(sys.argv[1]))
