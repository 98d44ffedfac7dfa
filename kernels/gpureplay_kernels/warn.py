"""Warnings that point at the user's line."""

import sys
import warnings


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("gpureplay", __package__):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"gpureplay: {message}", RuntimeWarning, stacklevel=level)
