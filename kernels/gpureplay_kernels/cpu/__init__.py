"""The CPU backend: Numba kernels on raw addresses, compiled once for every schema."""

from .ring import CpuRing

RING_TYPE = CpuRing
