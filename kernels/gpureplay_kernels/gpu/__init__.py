"""The host side of both GPU backends: which kernels an operation launches, and how."""
