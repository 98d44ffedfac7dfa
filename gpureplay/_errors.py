"""The package's exceptions."""


class EmptyBufferError(RuntimeError):
    """There is nothing to draw."""


class BufferFault(RuntimeError):
    """Raised by `check()` for bad values that only the kernels could see."""
