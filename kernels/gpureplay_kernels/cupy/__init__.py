"""The CuPy backend: CUDA C++, which CuPy compiles and launches on torch's memory and stream.

Blocks of one launch never communicate: what one writes, only a later launch reads. Within a block, a
barrier stands between a store and any other thread's access to its address.
"""

from .ring import CupyRing

RING_TYPE = CupyRing
