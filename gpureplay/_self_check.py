"""Real calls on one backend, which between them run every kernel.

The CPU backend is held to answers that are known in advance. A GPU backend is held to the same, and then to the CPU
backend's results for each of the scenarios below.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpureplay_kernels.backends import choose
from gpureplay_kernels.compat.torch import keep_gpu_busy

from ._batch import Batch
from ._options import Frames, Keys, Prioritized
from ._pool import SlotPool
from ._read_options import Image
from ._replay import ReplayBuffer
from ._sequence import SequenceBuffer

ENVS, KEPT, STEPS, EPISODE, STACK, WINDOW = 3, 40, 100, 10, 4, 5
GAMMA, DRAWS, TURNS = 0.5, 1000, 12
# What seed 0 first draws from the windows below. Every backend must agree.
FIRST_WINDOWS = [274, 243, 221, 273, 225, 180, 275, 195]
# From these sizes on, a sample and an update of priorities each take kernels that smaller ones do not.
LARGE_DRAW, LARGE_UPDATE = 40_000, 1100

Place = dict[str, Any]  # It holds a buffer's `device` and `backend`.
Results = Iterator[tuple[str, Tensor]]  # Each result has a name for the error message.


class WrongResult(Exception):
    pass


def _expect(what: str, found: Tensor, expected: Tensor) -> None:
    found, tolerance = found.cpu().double(), 1e-5 * found.is_floating_point()
    if found.shape != expected.shape or not torch.allclose(found, expected.double(), rtol=tolerance):
        raise WrongResult(f"wrong {what}")


def _stacks(ids: Tensor) -> Tensor:
    """uint8 [..., STACK, 4, 12]: frames that move on by one a step."""
    frames = ids[..., None] + ENVS * torch.arange(STACK)
    return ((frames[..., None, None] + torch.arange(48).view(4, 12)) % 251).to(torch.uint8)


def _rows(ids: Tensor, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    ended = ids // ENVS % EPISODE == EPISODE - 1
    rows = {"obs": _stacks(ids), "next_obs": _stacks(ids + ENVS), "reward": ids.float(), "terminated": ended}
    return {name: value.to(device) for name, value in rows.items()}


def _fill(buffer: ReplayBuffer | SequenceBuffer) -> None:
    """Writes more than a lap: in bulk from the host, and then a step from the device."""
    ids = torch.arange(STEPS * ENVS).view(STEPS, ENVS)
    buffer.extend(_rows(ids[:-1]))
    buffer.add(_rows(ids[-1], buffer.device))


def _transitions(place: Place, plain: bool = False, **options: Any) -> ReplayBuffer:
    """A full buffer. Unless it is `plain`, it has frames and priorities."""
    if not plain:
        options |= {"frames": Frames(STACK, spare=1), "priority": Prioritized(alpha=1, eps=0)}
    buffer = ReplayBuffer(KEPT * ENVS, num_envs=ENVS, seed=0, **options, **place)
    _fill(buffer)
    return buffer


def _contents(what: str, batch: Batch) -> Results:
    """These are copies, so that the batch can be refilled."""
    for name, tensor in {**batch, "ids": batch.ids, "weights": batch.weights, "mask": batch.mask}.items():
        yield f"{name} of {what}", tensor.clone()


# Answers that are known in advance.


def _check_transitions(place: Place) -> None:
    buffer, live = _transitions(place), torch.arange((STEPS - KEPT) * ENVS, STEPS * ENVS)
    _expect("live ids", buffer.ids(), live)
    buffer.update_priorities(live, live % 4)
    batch = buffer.sample(DRAWS, n_step=3, gamma=GAMMA, beta=1.0)
    ids = batch.ids.cpu()
    # Stratified draws give each row its share of the batch, to within two.
    shares = DRAWS * (live % 4) / (live % 4).sum()
    if ((ids[:, None] == live).sum(0) - shares).abs().max() >= 2:
        raise WrongResult("wrong frequencies of prioritized draws")
    left = EPISODE - ids // ENVS % EPISODE
    steps = left.clamp(max=3)
    returns = torch.stack([GAMMA**i * (ids + i * ENVS) * (i < steps) for i in range(3)]).sum(0)
    _expect("weights", batch.weights, 1 / (ids % 4))
    _expect("obs", batch["obs"], _stacks(ids))
    _expect("next_obs", batch["next_obs"], _stacks(ids + steps * ENVS))
    _expect("n-step returns", batch["reward"], returns)
    _expect("discounts", batch.discounts, GAMMA**steps * (left > 3))
    wanted = torch.arange(-2, 20)
    nearest = wanted.clamp((left - EPISODE)[:16, None], left[:16, None] - 1)
    chunks = buffer.get(ids[:16], offsets={"obs": wanted, "reward": 0})
    _expect("obs at offsets", chunks["obs"], _stacks(ids[:16, None] + nearest * ENVS))
    _expect("validity of offsets", chunks.valid["obs"], nearest == wanted)
    buffer.check()


def _check_windows(place: Place) -> None:
    buffer = SequenceBuffer(KEPT * ENVS, WINDOW, boundary="inside", num_envs=ENVS, seed=0, **place)
    _fill(buffer)
    batch, expected = buffer.sample(len(FIRST_WINDOWS)), torch.tensor(FIRST_WINDOWS)
    _expect("draws for a seed", batch.ids, expected)
    for name, value in _rows(expected[:, None] + ENVS * torch.arange(WINDOW)).items():
        _expect(f"windows of {name}", batch[name], value)
    buffer.check()


def _check_boundaries(place: Place) -> None:
    """The envs are reset without a flag after every third row, and the episode id changes at row 5."""
    t = torch.arange(9)[:, None].expand(9, ENVS)
    obs = _stacks(ENVS * (t + 20 * (t // 3)))
    steps = {"obs": obs, "next_obs": _stacks(ENVS * (t + 1 + 20 * (t // 3))), "run": t >= 5, "cost": t, "reward": 1}
    options = {"num_envs": ENVS, "keys": Keys(terminated=None, episode="run", sums=["cost"]), **place}
    rows, windows = ReplayBuffer(9 * ENVS, **options), SequenceBuffer(9 * ENVS, 3, boundary="pad", **options)
    for buffer in (rows, windows):
        buffer.extend(steps)
        buffer.end_episodes()
    ids, covered = torch.arange(9) * ENVS, torch.tensor([3, 2, 1, 2, 1, 1, 3, 2, 1])
    batch = rows.get(ids, n_step=3, gamma=1.0)
    _expect("steps between resets", batch.steps, covered)
    _expect("n-step sums", batch["cost"], torch.tensor([3, 3, 2, 7, 4, 5, 21, 15, 8]))
    _expect("windows between resets", windows.get(ids).lengths, covered)
    # Row 5 is one of its env's nine, and the whole of one of its four episodes.
    if abs((rows.sample(DRAWS, by="episode").ids // ENVS == 5).sum() - DRAWS / 4) > DRAWS / 20:
        raise WrongResult("wrong frequencies of draws by episode")
    _expect("draws among ids", rows.sample(2, among=[-1, 4, 9 * ENVS]).ids, torch.tensor([4, 4]))


def _check_horizons(place: Place) -> None:
    """Rows 0 to 3 terminate, rows 4 to 7 are truncated, and rows 8 to 11 go on."""
    buffer, t = ReplayBuffer(12, horizon=3, short="terminated", seed=0, **place), torch.arange(12)
    buffer.extend({"terminated": t == 3, "truncated": t == 7})
    _expect(
        "draws with a horizon", torch.unique(buffer.sample(DRAWS).ids.cpu()), torch.tensor([0, 1, 2, 3, 4, 5, 8, 9])
    )


def _check_pool(place: Place, fields: int) -> None:
    rows = torch.arange(2 * fields).view(fields, 2)
    pool = SlotPool(2, 1, dict.fromkeys(map(str, range(fields)), 0), **place)
    slots = pool.acquire(2)
    pool.write(slots, {str(index): row for index, row in enumerate(rows)})
    batch = pool.gather([[slot] for slot in slots])
    _expect(f"rows of a pool with {fields} fields", torch.stack([*batch.values()])[..., 0], rows)


# Scenarios whose results are compared between backends.


def _uniform_draws(place: Place) -> Results:
    buffer = _transitions(place, plain=True)
    yield from _contents("a uniform draw", batch := buffer.sample(64))
    yield from _contents("a refilled batch", buffer.sample(64, out=batch))
    yield from _contents("a draw without replacement", buffer.sample(64, replace=False))
    yield from _contents("a large uniform draw", buffer.sample(LARGE_DRAW, fields=["reward", "terminated"]))
    buffer.update(batch.ids % 8 + STEPS * ENVS - 8, {"reward": torch.arange(64.0)})  # The ids repeat.
    yield from _contents("updated rows", buffer.get(range(STEPS * ENVS - 9, STEPS * ENVS + 1)))


def _chosen_draws(place: Place) -> Results:
    rows = _transitions(place, plain=True)
    windows = SequenceBuffer(KEPT * ENVS, WINDOW, boundary="inside", stride=2, num_envs=ENVS, seed=0, **place)
    _fill(windows)
    for step in range(STEPS, STEPS + 3):  # The oldest episodes have then partly left.
        for buffer in (rows, windows):
            buffer.add(_rows(step * ENVS + torch.arange(ENVS)))
            yield from _contents("a draw by episode", buffer.sample(64, by="episode"))
    among = torch.arange((STEPS - KEPT + 4) * ENVS + 1)  # So few are live that some entries pass over them all.
    yield from _contents("a draw among ids", rows.sample(64, among=among))
    for size, ids in [(3, among), (300, torch.arange(STEPS * ENVS).repeat(4))]:
        yield from _contents("a draw among ids without replacement", rows.sample(size, among=ids, replace=False))


def _horizons(place: Place) -> Results:
    """The other values of `short` run the code that windows do."""
    buffer = _transitions(place, horizon=WINDOW, short="terminated")
    for step in range(STEPS, STEPS + WINDOW):  # Each row has a priority before it can be drawn.
        ids = step * ENVS + torch.arange(ENVS)
        buffer.add(_rows(ids))
        buffer.update_priorities(ids, 4.0)
        yield from _contents("a draw with a horizon", buffer.sample(64))
    yield "rows with a horizon", buffer.ids()


def _episodes_and_images(place: Place) -> Results:
    buffer = _transitions(place)
    ids = buffer.ids()
    yield from zip(("first rows", "last rows", "ends of episodes"), buffer.episode_bounds(ids), strict=True)
    yield "goals", buffer.goal_ids(ids)
    image = Image(shift=1, dtype=torch.float32, scale=1 / 255)
    yield from _contents("a batch of images", buffer.sample(16, n_step=3, gamma=GAMMA, images={"obs": image}))
    chunks = buffer.sample(16, images={"obs": image}, offsets={"obs": [-1, 0], "reward": range(20)}, pad="zero")
    yield from _contents("a batch with offsets", chunks)
    yield "validity of offsets", chunks.valid["reward"]


def _large_calls(place: Place) -> Results:
    buffer = _transitions(place)
    ids = torch.arange(LARGE_UPDATE) % (KEPT * ENVS) + (STEPS - KEPT) * ENVS
    # One row is so rare that it is drawn once, late in the batch, and every weight depends on it.
    buffer.update_priorities(ids, (torch.arange(LARGE_UPDATE) % 7 + 2).where(ids != STEPS * ENVS - 5, 0.015))
    yield "priorities", buffer.priorities(ids)
    yield from _contents("a large draw", buffer.sample(LARGE_DRAW, n_step=3, gamma=GAMMA, fields=["reward"]))


def _on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def _captured(function: Callable[[], None]) -> Callable[[], None]:
    """Torch's own stream for captures is on the GPU that first needed it, so this one is the current GPU's."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        function()
    replay: Callable[[], None] = graph.replay
    return replay


def _training(how: str, place: Place) -> Results:
    """Turns of an add, a sample and an update. On a GPU they queue up behind other work, and then run with no gap."""
    buffer = _transitions(place, offload=["obs", "next_obs"] if how == "with offload" else None)
    device, on_gpu = buffer.device, buffer.device.type == "cuda"
    coming = _rows(torch.arange(STEPS * ENVS, (STEPS + TURNS) * ENVS).view(TURNS, ENVS), device)
    step = {name: values[0].clone() for name, values in coming.items()}
    batch = buffer.sample(32, n_step=3, gamma=GAMMA)
    buffer.update_priorities(batch.ids, 2.0)
    learner = torch.cuda.Stream() if on_gpu and how == "on a second stream" else None  # type: ignore[no-untyped-call]

    def turn() -> None:
        buffer.add(step)
        with _on(learner):  # Only the buffer orders this stream with the writer's.
            buffer.sample(32, n_step=3, gamma=GAMMA, out=batch)
            buffer.update_priorities(batch.ids, (batch.ids % 5 + 1).float())

    take_turn = _captured(turn) if on_gpu and how == "in a CUDA graph" else turn
    if on_gpu:
        keep_gpu_busy()
    for index in range(TURNS):
        for name, values in coming.items():
            step[name].copy_(values[index])
        take_turn()
        with _on(learner):
            yield from _contents(f"a training step {how}", batch)
    buffer.check()


_SCENARIOS: list[Callable[[Place], Results]] = [
    _uniform_draws,
    _chosen_draws,
    _horizons,
    _episodes_and_images,
    _large_calls,
    *(partial(_training, how) for how in ("with no waits", "in a CUDA graph", "on a second stream", "with offload")),
]


def self_check(device: torch.device, backend: str) -> None:
    """Raises WrongResult, or whatever the backend raises."""
    place = {"device": device, "backend": backend}
    _check_transitions(place)
    _check_windows(place)
    _check_boundaries(place)
    _check_horizons(place)
    _check_pool(place, fields=3)
    if (most := choose(device, backend).ring_type.table_type.columns_in_a_launch) is not None:
        _check_pool(place, fields=most + 1)
    if device.type != "cuda":
        return
    with torch.cuda.device(device):
        for scenario in _SCENARIOS:
            results = [*scenario(place)]
            torch.cuda.synchronize()
            for (what, found), (_, expected) in zip(results, scenario({"device": "cpu"}), strict=True):
                _expect(what, found, expected)
