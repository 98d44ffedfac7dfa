"""Small steps to write, and comparisons that work on any device."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

from gpureplay import BufferFault, EmptyBufferError, Keys, Prioritized

PROPORTIONAL = Prioritized(alpha=1, eps=0)  # mass equals priority
# For tests of what happens before any kernel runs. The other targets cover the host side of the GPU backends.
not_interpreted = pytest.mark.skipif("config.getoption('target') == 'interpreter'", reason="too slow")


def transitions(obs, next_obs=None, *, reward=1, terminated=False, truncated=False):
    """Steps whose observations are numbers, shaped like `obs`. By default each leads to `obs + 1`."""
    obs = np.array(obs, np.float32)

    def spread(value, dtype):
        return np.broadcast_to(np.array(value, dtype), obs.shape).copy()

    return {
        "obs": obs,
        "next_obs": spread(obs + 1 if next_obs is None else next_obs, np.float32),
        "reward": spread(reward, np.float32),
        "terminated": spread(terminated, bool),
        "truncated": spread(truncated, bool),
    }


def numbered(*shape, start=0):
    """Steps with one field, `x`, that counts up: written to a new buffer, each row holds its id."""
    return {"x": np.arange(start, start + np.prod(shape, dtype=int), dtype=np.int64).reshape(shape)}


def filled(buffer, steps, **options):
    buffer.extend(steps, **options)
    return buffer


def everything(buffer, **options):
    return buffer.get(buffer.ids(), **options)


def on_host(leaf):
    return leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else torch.from_numpy(np.array(leaf))


def bits(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, where="batch"):
    """The same nesting, shapes, dtypes and bits."""
    if isinstance(expected, Mapping):
        assert isinstance(actual, Mapping), where
        assert set(actual) == set(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple):
        assert isinstance(actual, tuple), where
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{at}]")
    else:
        assert isinstance(actual, torch.Tensor), where
        actual, expected = on_host(actual), on_host(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if bits(actual) != bits(expected):
            raise AssertionError(f"{where} is\n{actual}\nexpected\n{expected}")


def assert_close(actual, expected, rtol=1e-4, atol=0.0):
    """A float32 tensor of the expected shape, right up to rounding."""
    torch.testing.assert_close(on_host(actual), on_host(expected).float(), rtol=rtol, atol=atol)


@contextlib.contextmanager
def records_a_fault(buffer):
    """The block gives a bad priority, which warns by the next call that may wait, and which `check` raises."""
    with pytest.warns(RuntimeWarning):
        yield
        len(buffer)
    with pytest.raises(BufferFault):
        buffer.check()


def assert_nothing_to_draw(target, buffer, *, has_drawn, size=2, **options):
    if has_drawn and target.defers_faults:
        batch = buffer.sample(size, **options)
        with pytest.raises(BufferFault, match="nothing to draw"):
            len(buffer)
        assert not batch.mask.any()
        assert batch.weights.tolist() == [0] * size
        assert batch.ids.tolist() == [-1] * size
    else:
        with pytest.raises(EmptyBufferError):
            buffer.sample(size, **options)


@contextlib.contextmanager
def warns_once(pattern):
    """The block gives exactly one warning, however often it repeats the cause, and that points at the test."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [warning.category for warning in caught] == [RuntimeWarning], [str(warning.message) for warning in caught]
    assert re.search(pattern, str(caught[0].message), re.DOTALL), caught[0].message
    assert Path(caught[0].filename).is_relative_to(Path(__file__).parents[1])


def advised_keys(read, about):
    """The Keys in the line of a refusal's advice that has these words. The read must be refused."""
    with pytest.raises(ValueError) as refusal:
        read()
    [advice] = [line for line in str(refusal.value).splitlines()[1:] if about in line]
    return eval(re.search(r"keys=(Keys\((?:[^()]|\([^()]*\))*\))", advice)[1], {"Keys": Keys})
