"""The Triton backend.

Programs of one launch never communicate: what one writes, only a later launch reads. Within a program, a
barrier stands between a store and any other access to its address.
"""

from .ring import TritonRing

RING_TYPE = TritonRing
