"""Warnings that point at the user's line."""

import sys
import warnings

# On some versions of torch, its compiler wraps our calls.
_OURS = ("gpureplay.", f"{__package__}.", "torch._dynamo.", "torch._compile.")


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"gpureplay: {message}", RuntimeWarning, stacklevel=level)
