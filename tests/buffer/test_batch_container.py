"""A batch is an ordinary container: paths, assignment, pytrees and torch.compile."""

import copy
import gc
import pickle
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import default_collate, default_convert

from gpureplay import Batch, Keys
from tests.behaviour.helpers import PROPORTIONAL, assert_same, filled

State = namedtuple("State", ["h", "c"])
X = np.arange(4, dtype=np.float32)


@pytest.fixture
def buffer(target):
    steps = {"obs": X, "next": {"obs": X + 1, "state": State(X + 2, X + 3)}, "reward": X, "terminated": X == 3}
    return filled(target.replay(4, priority=PROPORTIONAL), steps, priorities=X + 1)


def test_a_tuple_is_a_path(buffer):
    batch = buffer.get([1])
    assert batch["next", "obs"] is batch["next"]["obs"] and batch["next", "state", "c"].tolist() == [4]
    assert batch["obs",] is batch["obs"] and ("next", "obs") in batch
    for missing in [("next", "reward"), ("obs", 0), (), "ids"]:
        assert missing not in batch and batch.get(missing) is None
        with pytest.raises(KeyError):
            del batch[missing]


def test_fields_are_set_and_deleted_until_a_refill(buffer):
    batch, one = buffer.get([1]), torch.ones(1)
    before = copy.copy(batch)
    batch["target"], batch["next", "state", "h"], batch["new", "deep"], batch["note"] = one, one, one, "text"
    del batch["obs"], batch["next", "obs"]
    assert list(batch) == ["next", "reward", "terminated", "target", "new", "note"]
    assert list(batch["next"]) == ["state"] and batch["next"]["state"].h is one and batch["new"] == {"deep": one}
    moved = batch.to("meta")
    assert moved["target"].is_meta and moved["note"] == "text" and "note: 'text'" in repr(moved)
    assert pickle.loads(pickle.dumps(batch))["new", "deep"].tolist() == [1]
    with pytest.raises(KeyError, match="'reward' is one array"):
        batch["reward", "part"] = one
    assert_same(before, buffer.get([1]))
    assert_same(buffer.get([2], out=batch), buffer.get([2]))


def test_a_refill_restores_a_flat_batch_too(target):
    buffer = filled(target.replay(4), {"a": X, "b": X})
    batch = buffer.get([0])
    batch["a"] = batch.pop("b") * 2
    assert_same(buffer.get([3], out=batch), {"a": X[3:], "b": X[3:]})


def test_a_batch_is_a_pytree_of_its_fields_and_attributes(buffer):
    batch = buffer.sample((2, 3), gamma=0.5)
    second = pytree.tree_map(lambda tensor: tensor[1], batch)
    assert type(second) is Batch and type(second["next", "state"]) is State
    assert_same(
        (second["next", "obs"], second.ids, second.discounts),
        (batch["next", "obs"][1], batch.ids[1], batch.discounts[1]),
    )
    joined = pytree.tree_map(lambda *parts: torch.cat(parts), second, second)
    assert joined.weights.tolist() == batch.weights[1].tolist() * 2
    names = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(batch)]
    assert names[:2] == ["['obs']", "['next']['obs']"] and names[6:] == [
        ".ids",
        ".weights",
        ".mask",
        ".steps",
        ".discounts",
    ]
    assert torch.vmap(lambda rows: (rows["obs"] * rows.weights).sum())(batch).shape == (2,)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its compiler cannot trace an assignment to a batch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("refill", [False, True], ids=["fresh", "out"])
def test_a_compiled_loss_reads_a_batch_in_one_graph(target, buffer, refill):
    def loss(batch):
        batch["target"] = batch["reward"] + batch.discounts * batch["next", "obs"] + batch["next"]["state"].h
        return (batch.weights * (batch["target"] - batch["obs"]) * batch.mask).sum() + (batch.ids * batch.steps).sum()

    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    twin, batch = copy.deepcopy(buffer), None
    for _ in range(5):
        batch = buffer.sample(8, n_step=2, gamma=0.5, out=batch if refill else None)
        torch.testing.assert_close(compiled(batch), loss(twin.sample(8, n_step=2, gamma=0.5)))
        assert "target" in batch
    assert len(graphs) <= 1 + refill


def test_a_batch_does_not_keep_its_buffers_rows_alive(target):
    buffer = filled(target.replay(4), {"x": np.zeros((4, 2**16))})
    batch, ring = buffer.sample(4), weakref.ref(buffer._store.ring)
    gc.disable()
    try:
        del buffer
        assert ring() is None and not batch["x"].any()
    finally:
        gc.enable()


def test_pop_takes_paths_and_a_default(buffer):
    batch = buffer.get([1])
    assert batch.pop(("next", "obs")).tolist() == [2] and batch.pop(("next", "obs"), None) is None
    with pytest.raises(KeyError):
        batch.pop(("next", "obs"))


def test_collated_batches_are_a_dict_without_one_batchs_attributes(buffer):
    collated = default_collate([buffer.get([0, 1]), buffer.get([2, 3])])
    assert type(collated) is dict and collated["next"]["obs"].tolist() == [[1, 2], [3, 4]]
    assert type(default_convert(buffer.get([0]))) is dict


def test_to_moves_a_field_that_is_alone_on_another_device(buffer):
    batch = buffer.get([1]).to("meta")
    assert batch.to("meta") is batch
    batch["next", "target"] = torch.zeros(1)
    assert batch.to("meta")["next", "target"].is_meta


def test_repr_shows_a_value_that_moves_but_is_no_array(buffer):
    batch = buffer.get([1])
    batch["model"] = torch.nn.Identity()
    assert "model: Identity()" in repr(batch)


def test_to_numpy_keeps_the_nesting_and_shares_memory_on_a_cpu(target, buffer):
    batch = buffer.get([[2], [0]], gamma=0.5)
    batch["obs"].requires_grad_()
    batch["note"] = "mine"
    arrays = batch.to_numpy()
    assert type(arrays) is type(arrays["next"]) is dict and list(arrays) == list(batch) and arrays["note"] == "mine"
    state = arrays["next"]["state"]
    assert type(state) is State and type(state.c) is np.ndarray and state.c.tolist() == [[5], [3]]
    assert (arrays["obs"].dtype, arrays["terminated"].dtype) == (np.float32, bool)
    buffer.get([[1], [3]], gamma=0.5, out=batch)
    assert arrays["obs"].tolist() == ([[1], [3]] if target.device == "cpu" else [[2], [0]])


def test_to_numpy_adds_the_attributes_unless_a_field_has_the_name_of_one(buffer):
    batch = buffer.get([3, 9], fields=["obs"], gamma=0.5)
    arrays = {name: array.tolist() for name, array in batch.to_numpy(attributes=True).items()}
    expected = {"obs": [3, 0], "ids": [3, 9], "weights": [1, 0], "mask": [True, False], "steps": [1, 0]}
    assert arrays == expected | {"discounts": [0, 0]}
    batch["mask"] = batch["obs"]
    assert batch.to_numpy()["mask"].tolist() == [3, 0]
    with pytest.raises(ValueError, match=r"batch\['own_mask'\] = batch.pop\('mask'\)"):
        batch.to_numpy(attributes=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2], ids=str)
def test_to_numpy_widens_a_dtype_that_numpy_lacks(target, dtype):
    array = filled(target.replay(2), {"x": torch.tensor([1.5, -4096]).to(dtype)}).get([0, 1]).to_numpy()["x"]
    assert array.dtype == np.float32 and array.tolist() == [1.5, -4096]


@pytest.mark.needs("cpu")
def test_arrays_outlive_their_batch(target):
    buffer = filled(target.replay(2), {"x": np.arange(2, dtype=np.uint8).repeat(1 << 20).reshape(2, -1)})
    kept = buffer.get([0]).to_numpy()["x"]
    assert buffer.get([1])["x"].all() and not kept.any()


def test_the_advice_for_an_attribute_that_windows_lack_works(target):
    buffer = filled(target.sequences(2, 2, boundary="inside", keys=Keys(terminated="dead")), {"dead": [0.0, 1.0]})
    for batch in (buffer.get([0]), next(buffer.episodes())):
        with pytest.raises(AttributeError) as caught:
            _ = batch.discounts
        line = str(caught.value).split("as in ")[1]
        assert eval(line, {"batch": batch, "gamma": 0.5}).view(-1).tolist() == [0.5, 0]
        with pytest.raises(AttributeError, match=r"goal_ids\(batch.ids\)"):
            _ = batch.goal_ids
