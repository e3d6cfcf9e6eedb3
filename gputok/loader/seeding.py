"""Seeded choices. NumPy's generators may change between releases, and a saved state must not."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def key_of(*names: int | str) -> int:
    """64 bits that depend on every name."""
    digest = hashlib.blake2b(" ".join(map(str, names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def shuffled(numbers: NDArray[np.int64], key: int) -> NDArray[np.int64]:
    """A permutation of distinct numbers, as indices. The hash is one to one, so nothing ties."""
    mixed = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(mixed ^ mixed >> np.uint64(31))
