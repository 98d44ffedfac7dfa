"""Small TensorDicts [1, T] of one env, whose n-step rows can be worked out by eye."""

import torch
from tensordict import TensorDict


def stream(starts, entries=()):
    """Steps from each observation to that plus 1, with reward 1 and no flag. `entries` are [T, ...]."""
    obs = torch.tensor(list(starts), dtype=torch.float32)[None, :, None]
    no = torch.zeros_like(obs, dtype=torch.bool)
    following = {"observation": obs + 1, "reward": torch.ones_like(obs), "done": no, "terminated": no.clone()}
    data = TensorDict({"observation": obs, "next": following}, obs.shape[:2])
    for key, value in dict(entries).items():
        data[key] = torch.as_tensor(value)[None]
    return data


def steps_of(buffer):
    return buffer[:]["steps_to_next_obs"].tolist()
