"""What release 0.2.0 saved opens whole, and its rows keep their boundaries. Never write these files again."""

import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from gpureplay import BufferFault, Frames, Hindsight, Image, Keys, Prioritized, ReplayBuffer, SequenceBuffer
from tests.behaviour.helpers import advised_keys, assert_same, everything, transitions
from tests.checkpoint.helpers import PLACE

FIXTURES = Path(__file__).parents[1] / "fixtures" / "0.2.0"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


def saved_state(name):
    return torch.load(FIXTURES / "state-dicts.pt", weights_only=True)[name]


def loaded(name, **options):
    kind = SequenceBuffer if "SequenceBuffer" in saved_state(name)["description"] else ReplayBuffer
    return kind.load(FIXTURES / f"{name}.safetensors", **PLACE, **options)


def without_truncated(steps):
    return {name: value for name, value in steps.items() if name != "truncated"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("route", ["file", "state_dict", "pickle"])
def test_every_tensor_and_counter_comes_back(name, route):
    buffer = unpickled("buffers")[name] if route == "pickle" else loaded(name)
    if route == "state_dict":
        buffer.clear()
        buffer.load_state_dict(saved_state(name))
    state, expected = buffer.state_dict(), saved_state(name)
    description, saved = (json.loads(each.pop("description")) for each in (state, expected))
    assert_same(state, expected)
    assert_same(state, safetensors.torch.load_file(FIXTURES / f"{name}.safetensors"))
    keys, saved_keys = description["options"].pop("keys"), saved["options"].pop("keys")
    assert description == saved
    default_last = {"last": list(Keys().last)} if saved_keys["last"] == ["next", "next_*"] else {}
    assert keys | {"discount": None} == saved_keys | default_last | {"sums": None}


def test_there_are_ten():
    assert len(NAMES) == 10


def test_saved_rows_stay_joined_and_new_rows_are_compared():
    fresh = ReplayBuffer(8, priority=Prioritized(1, 0), **PLACE)
    fresh.load_state_dict(saved_state("unflagged-reset"))
    for buffer in (loaded("unflagged-reset"), fresh, pickle.loads(pickle.dumps(fresh))):
        buffer.extend(without_truncated(transitions([52, 70, 71])))
        assert everything(buffer, n_step=3, gamma=1)["reward"].tolist() == [102, 201, 201, 101, 1, 2, 1]
    moved = ReplayBuffer(8, **PLACE)
    moved.extend_episodes(FIXTURES / "unflagged-reset.safetensors")
    assert moved.goal_ids([0], "final").tolist() == [3]
    for name in ("inside-windows", "cross-windows"):
        assert everything(loaded(name))["obs"].tolist() == [[0, 1], [1, 50], [50, 51]]


def test_saved_rows_that_never_follow_are_not_refused():
    batch = everything(loaded("unrelated-rows"), n_step=2, gamma=1)
    assert batch["reward"].tolist() == [7, 207, 4, 209, 11, 211, 6, 106]


def test_each_upgrade_step_for_fields_without_roles():
    def read(keys=None):
        return everything(loaded("fields-without-roles", keys=keys), n_step=3, gamma=1)

    assert everything(loaded("fields-without-roles"))["cost"].tolist() == [1, 2, 4, 8]
    keys = advised_keys(read, "every ending")
    keys = advised_keys(lambda: read(keys), "multiplies gamma")
    keys = advised_keys(lambda: read(keys), "To sum")
    batch = read(keys)
    assert (batch["reward"].tolist(), batch["cost"].tolist()) == ([1.5, 1, 200, 100], [2, 2, 12, 8])
    assert batch["obs_next"].tolist() == [2, 2, 52, 52]
    for other in ({"episode": "episode_index"}, {"next_obs": "obs_next"}):
        assert read(Keys(truncated=None, discount=None, sums=[], **other)).steps.tolist() == [2, 1, 2, 1]
    from_a_state = ReplayBuffer(8, keys=keys, **PLACE)
    from_a_state.load_state_dict(saved_state("fields-without-roles"))
    assert_same(everything(from_a_state, n_step=3, gamma=1), batch)


def test_stacks_are_rebuilt_when_a_flag_gets_its_role():
    keys = advised_keys(lambda: everything(loaded("frames-without-flags")), "only at true endings")
    expected = [[[1, 1, 1], [1, 1, 2]], [[51, 51, 51], [51, 51, 52]]]
    assert everything(loaded("frames-without-flags", keys=keys))["obs"].tolist() == expected
    buffer = SequenceBuffer(4, 2, boundary="inside", frames=Frames(3, stacked=False, spare=0), keys=keys, **PLACE)
    buffer.load_state_dict(saved_state("frames-without-flags"))
    assert everything(buffer)["obs"].tolist() == expected


def test_renormalized_frames_keep_their_stacks_and_can_go_on_without_next_obs():
    assert everything(loaded("renormalized-frames"))["obs"].tolist() == [[0, 0], [1, 1], [2, 2], [3, 3]]
    buffer = loaded("renormalized-frames", keys=Keys(next_obs=None))
    buffer.extend(without_truncated(transitions([4, 5], [5.5, 6.5])))
    assert everything(buffer)["obs"].tolist() == [[0, 0], [1, 1], [2, 2], [3, 3], [3, 4], [4, 5]]
    assert everything(buffer)["next_obs"].tolist() == [1.5, 2.5, 3.5, 4.5, 5.5, 6.5]


def test_compact_fields_and_a_fault():
    batch = everything(loaded("compact-fields"), n_step=3, gamma=1)
    assert (batch["half"].tolist(), batch["small"].tolist()) == ([0, 1, 50, 51], [-1, 2, 3, 4])
    assert (batch["wave"][0], batch["count"].cpu().numpy()[3], batch["state"].shape) == (1j, 60000, (2, 4, 1))
    assert batch["s"]["later"].tolist() == [51, 52, 52, 52]
    with pytest.raises(BufferFault, match="priority"):
        loaded("trimmed-with-a-fault").check()


def test_options_batches_and_a_mix():
    options = [Keys(), Keys(last=["later"]), Image(shift=2, dtype=torch.float32, scale=0.5)]
    assert unpickled("options") == [*options, Hindsight(torch.sub, share=0.5, strategy="final")]
    relabelled, mixed, discounted = unpickled("batches")
    assert (relabelled.goal_ids.tolist(), mixed.source.tolist()) == ([3] * 4, [0, 0, 1, 1])
    assert (discounted["reward"].item(), discounted.discounts.item()) == (26.5, 0.125)
    assert unpickled("mix").sample(4)["reward"].sign().tolist() == [1, 1, -1, -1]
