"""Sizes that the launchers share with kernels/cuda. A test holds the two sets equal."""

CHUNK_BYTES = 16
TILE_THREADS = 256
TILE_BYTES = TILE_THREADS * CHUNK_BYTES
SPLIT_TILE_CHUNKS = TILE_THREADS - 2
MAX_STATES = 256
SHARED_STEPS = 12288
THREAD_PIECE_BYTES = 24
WARP_PIECE_BYTES = 1024  # the host merges longer pieces
MERGE_THREADS = 128
GROUP_TILES = 128
ID_BITS = 21
SLOT_BITS = 24
KIND_SHIFT = 29

VECTOR_WORDS = 4  # 32-bit words in one 16-byte load or store


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
