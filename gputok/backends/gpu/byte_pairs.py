"""Launches kernels/cuda/byte_pairs.cu, which solves the misses of a byte-level BPE model."""

from gputok.backends.gpu.geometry import MERGE_THREADS
from gputok.backends.gpu.pieces import Pieces
from gputok.backends.gpu.staging import DeviceText
from gputok.backends.gpu.workbench import Workbench
from gputok.compiler.tables import Vocabulary

# The number of misses is known only on the device, so the grid goes by the size of the text. It
# stops at a few waves of blocks, which evens out pieces of different lengths.
_BYTES_PER_BLOCK = 1024
_BLOCKS_PER_PROCESSOR = 32


class BytePairSolver:
    def __init__(self, bench: Workbench, vocabulary: Vocabulary) -> None:
        self._bench = bench
        long_pieces = bench.module.struct(
            "LongPieceTable",
            slots=bench.table(vocabulary.long_pieces),
            mask=len(vocabulary.long_pieces) - 1,
            longest=vocabulary.longest,
            token_bytes=bench.table(vocabulary.token_bytes),
            token_offsets=bench.table(vocabulary.token_offsets),
        )
        self._model = bench.module.struct(
            "BytePairs",
            byte_symbols=bench.table(vocabulary.byte_symbols),
            unknown_id=vocabulary.unknown_id,
            fuse_unknown=vocabulary.fuse_unknown,
            pairs=bench.pair_table(vocabulary.pairs),
            merged=bench.table(vocabulary.merged),
            long_pieces=long_pieces,
        )

    def solve(self, text: DeviceText, pieces: Pieces) -> None:
        """Queue the work that gives each distinct miss its answer."""
        most = _BLOCKS_PER_PROCESSOR * self._bench.runtime.multiprocessors
        blocks = 2 * min(text.size // _BYTES_PER_BLOCK + 1, most)  # for warps, and for threads
        self._bench.launch(
            "merge_misses", blocks, MERGE_THREADS, text.text, self._model, pieces.misses,
            pieces.answers,
        )  # fmt: skip
