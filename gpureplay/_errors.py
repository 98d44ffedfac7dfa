"""The package's exceptions."""


class EmptyBufferError(RuntimeError):
    """There is nothing to draw."""


class BufferFault(RuntimeError):
    """Raised by `check()` for bad values that only the kernels could see."""


class CheckpointError(Exception):
    """A checkpoint is damaged, is not gpureplay's, or comes from a newer release."""
