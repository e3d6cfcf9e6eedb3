"""What counting gives, and what a trainer starts from: flat arrays, as Arrow lays them out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# No weight, and no count of a pair, reaches this. Every trainer may count in signed 64 bits.
COUNT_LIMIT = 1 << 62


@dataclass(frozen=True, eq=False)
class PieceCounts:
    """Piece i is `data[offsets[i]:offsets[i + 1]]`, and occurs `weights[i]` times.

    No piece is empty and no weight is 0. The order means nothing.
    """

    data: NDArray[np.uint8]
    offsets: NDArray[np.int64]
    weights: NDArray[np.int64]

    @classmethod
    def of(cls, counts: Mapping[bytes, int]) -> "PieceCounts":
        data = np.frombuffer(b"".join(counts), np.uint8)
        return cls(data, _offsets(counts), np.array(list(counts.values()), np.int64))

    def __len__(self) -> int:
        return len(self.weights)

    def items(self) -> list[tuple[bytes, int]]:
        data, ends = self.data.tobytes(), self.offsets.tolist()
        return [(data[ends[i] : ends[i + 1]], n) for i, n in enumerate(self.weights.tolist())]


@dataclass(frozen=True, eq=False)
class Symbols:
    """Piece i starts as `ids[offsets[i]:offsets[i + 1]]`, and counts `weights[i]` times.

    The ids are of any alphabet, and below 2**24. A piece may have one symbol or none, and two
    pieces may be equal. There are fewer than 2**31 symbols and pieces together. A trainer only
    reads these arrays.
    """

    ids: NDArray[np.int32]
    offsets: NDArray[np.int64]
    weights: NDArray[np.int64]

    @classmethod
    def of(cls, pieces: Sequence[tuple[Sequence[int], int]]) -> "Symbols":
        return cls(
            np.array([id_ for ids, _ in pieces for id_ in ids], np.int32),
            _offsets(ids for ids, _ in pieces),
            np.array([weight for _, weight in pieces], np.int64),
        )

    def __len__(self) -> int:
        return len(self.weights)

    def items(self) -> list[tuple[list[int], int]]:
        ids, ends = self.ids.tolist(), self.offsets.tolist()
        return [(ids[ends[i] : ends[i + 1]], n) for i, n in enumerate(self.weights.tolist())]


def _offsets(pieces: Iterable[Sequence[int]]) -> NDArray[np.int64]:
    return np.cumsum([0, *map(len, pieces)], dtype=np.int64)
