"""Exact, fast tokenization on the GPU and the CPU. Only the names exported here are public."""

from gputok.batch import TokenBatch
from gputok.errors import (
    DeviceError,
    GputokError,
    GputokWarning,
    InputError,
    MismatchError,
    UnsupportedError,
)

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "GputokError",
    "GputokWarning",
    "InputError",
    "MismatchError",
    "TokenBatch",
    "UnsupportedError",
]
