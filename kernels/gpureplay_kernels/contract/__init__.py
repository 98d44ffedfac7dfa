"""What the facade asks of a backend, and the state that all backends share."""

from .offsets import Offsets
from .read import Form, Output, PreparedRead, Read
from .resizing import LiveFrames
from .ring import Ring
from .table import Table
from .values import NUMPY_DTYPES, Scalar, Source

__all__ = [
    "NUMPY_DTYPES",
    "Form",
    "LiveFrames",
    "Offsets",
    "Output",
    "PreparedRead",
    "Read",
    "Ring",
    "Scalar",
    "Source",
    "Table",
]
