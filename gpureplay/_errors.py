"""The package's exceptions."""

import contextlib
from collections.abc import Iterator


class EmptyBufferError(RuntimeError):
    """There is nothing to sample: the buffer has no transition or whole window, or too few for `replace=False`."""


class BufferFault(RuntimeError):
    """An earlier call on a GPU stored or returned wrong data, and could not say so without synchronizing.

    The next call that synchronizes raises it, once, and can then be repeated. `check()` also raises it for a priority
    that was not finite, which otherwise only warns.
    """


class NoStreamError(ValueError):
    """Most rows do not follow the row before them. Adapters catch it to give their own remedies."""


class CheckpointError(Exception):
    """A checkpoint is damaged, is not gpureplay's, or comes from a newer release."""


def nested_call(owner: str, instead: str) -> RuntimeError:
    return RuntimeError(
        f"the {owner} was called while this thread was inside another of its calls, as happens in a signal handler or "
        f"a finalizer, and nothing was changed. {instead}"
    )


@contextlib.contextmanager
def refusing(action: str) -> Iterator[None]:
    """Say what was being done with a checkpoint, in front of the reason why it cannot be."""
    try:
        yield
    except CheckpointError as error:
        error.args = (f"{action}: {error}",)
        raise
