"""The forms in which users hold a step, each beside the same step as flat float32 NumPy arrays."""

import functools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bench.pairs import Pair, control_rows
from bench.timing import Call
from bench.workloads import Setup
from gpureplay import Field, Prioritized, ReplayBuffer

ENVS, UNROLL = 8, 128
STATE = (2, 256)  # These are an LSTM's layers and width.


def pairs(setup: Setup) -> Iterator[Pair]:
    rows = 1024 if setup.tiny else 2**20
    yield from _adds(setup, min(rows, 2**16))
    yield _recurrent_states(setup, min(rows, 2**14))
    buffer = ReplayBuffer(rows, num_envs=ENVS, device=setup.device, backend=setup.backend)
    buffer.extend({"reward": torch.rand(rows // ENVS * 3 // 2, ENVS)})
    counting = functools.partial(torch.arange, rows, device=setup.device)
    yield Pair(f"`ids()` of {rows:,} rows", buffer.ids, "`torch.arange`", counting, 10)


def _adds(setup: Setup, rows: int) -> Iterator[Pair]:
    plain = control_rows(ENVS)

    def adder(step: Any, first: Any = plain, options: Any = (), **arguments: Any) -> Call:
        """`first` sets the schema."""
        buffer = ReplayBuffer(rows, num_envs=ENVS, device=setup.device, backend=setup.backend, **dict(options))
        buffer.add(first)
        return functools.partial(buffer.add, step, **arguments)

    tensors = {name: torch.from_numpy(leaf).to(setup.device) for name, leaf in plain.items()}
    wide = {name: leaf.astype(np.float64) if leaf.dtype == np.float32 else leaf for name, leaf in plain.items()}
    nested = plain | {name: {"state": plain[name]} for name in ("obs", "next_obs")}
    quantized = {"fields": dict.fromkeys(("obs", "next_obs"), Field(quantize=(0, 1)))}
    forms = {
        "tensors": adder(tensors),
        "a float64 reward": adder(plain | {"reward": wide["reward"]}),
        "all float64": adder(wide),
        "a mask": adder(plain, mask=np.arange(ENVS) > 0),
        "priorities": adder(plain, options={"priority": Prioritized()}, priorities=plain["reward"]),
        "nested fields": adder(nested, nested),
        "unpickled arrays": adder(pickle.loads(pickle.dumps(plain))),
        "`quantize`": adder(plain, options=quantized),
    }
    for name, call in forms.items():
        yield Pair(f"`add` of {ENVS} rows, {name}", call, "plain arrays", adder(plain), 2)


def _recurrent_states(setup: Setup, rows: int) -> Pair:
    layers, width = STATE
    flat = {name: torch.from_numpy(leaf).to(setup.device) for name, leaf in control_rows(UNROLL).items()}
    state = tuple(torch.rand(layers, UNROLL, width, device=setup.device) for _ in "hc")
    buffer = ReplayBuffer(rows, fields={"state": Field(batch_dim=1)}, device=setup.device, backend=setup.backend)
    stores = [(leaf.new_zeros(rows, *leaf.shape[1:]), leaf) for leaf in flat.values()]
    state_stores = [(leaf.new_zeros(layers, rows, width), leaf) for leaf in state]
    start = 0

    def assign() -> None:
        nonlocal start
        place, start = slice(start, start + UNROLL), (start + UNROLL) % rows
        for store, leaf in stores:
            store[place] = leaf
        for store, leaf in state_stores:
            store[:, place] = leaf

    extend = functools.partial(buffer.extend, flat | {"state": state})
    for _ in range(rows // UNROLL):  # Then neither meets a new page.
        extend()
    return Pair(f"`extend` of {UNROLL} rows, `(h, c)` under `batch_dim=1`", extend, "slice assignment", assign, 1)
