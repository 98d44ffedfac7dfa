"""Episodes between a card and the host, and mixed batches in a graph."""

import pytest
import torch

import gpureplay
from bench.graphs import capture
from gpureplay import BufferFault, Field, Frames, Mix, Prioritized
from tests.gpu.helpers import BATCH, STACK, Loop, every_kind, no_waits, rows


@pytest.mark.parametrize("offload", [None, ["obs", "next_obs"]])
def test_episodes_move_to_the_card_and_back(target, offload):
    source = Loop(target, "frames").buffer
    options = {"frames": Frames(STACK, spare=4.0), "priority": Prioritized()}
    host, card = gpureplay.ReplayBuffer(99, device="cpu", **options), target.replay(99, offload=offload, **options)
    host.extend_episodes(source)
    card.extend_episodes(host)
    batch = card.sample(200)
    torch.testing.assert_close({name: leaf.cpu() for name, leaf in batch.items()}, rows(batch["action"].cpu()))
    assert len(card) == len(source)
    assert torch.equal(card.priorities(batch.ids), source.priorities(batch["action"]))


@every_kind
@pytest.mark.parametrize("size", [BATCH, (3, BATCH)], ids=["flat", "slices"])
def test_a_mix_is_captured_and_never_waits(target, kind, size):
    loops = [Loop(target, kind) for _ in range(2)]
    mix = Mix([loop.buffer for loop in loops], [3, 1])
    out = mix.sample(size)

    def turn():
        mix.update_priorities(mix.sample(size, out=out), out.source + 7.0)

    replay, seen = capture(turn, target.device), set()
    for _ in range(3):
        replay()
        ids = out.ids.cpu()
        firsts = out["action"].cpu()[..., 0] if kind == "windows" else out["action"].cpu()
        assert torch.equal(firsts, ids)
        assert torch.equal(out["obs"].cpu(), rows(out["action"].cpu())["obs"])
        if kind != "plain":
            assert (loops[1].buffer.priorities(out.ids[..., -BATCH // 4 :]) == 8).all()
        seen.add(tuple(ids.view(-1).tolist()))
    assert len(seen) == 3
    with no_waits():
        turn()
        mix.sample(size)


def test_a_value_that_did_not_fit_is_still_a_fault_in_the_buffer_that_takes_its_checkpoint(target, tmp_path):
    saved, buffer = target.replay(4, fields={"x": Field(store=torch.float16)}), target.replay(4)
    for value in (1.0, 1e6):
        saved.add({"x": torch.tensor(value, device=target.device)})
    with pytest.raises(BufferFault):
        saved.save(tmp_path / "buffer")
    buffer.extend_episodes(tmp_path / "buffer")
    with pytest.raises(BufferFault, match="cannot hold"):
        len(buffer)
    assert len(buffer) == 2
