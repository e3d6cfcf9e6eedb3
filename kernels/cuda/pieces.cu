// Lists each tile's pieces, looks them up, and finds the distinct ones among the misses.
#include "../core/piece_table.h"
#include "pieces.cuh"

namespace gputok {

// Reads text from any byte on, a word at a time, with aligned loads.
class WordReader {
 public:
  GPUTOK_INLINE WordReader(const u32* words, u32 start)
      : at_(words + start / 4), shift_(8 * (start % 4)), held_(*at_) {}

  GPUTOK_INLINE u32 next() {
    const u32 low = held_;
    held_ = *++at_;
    return __funnelshift_r(low, held_, shift_);
  }

  // Bytes beyond the first `room`, which is at least 1, read as zero.
  GPUTOK_INLINE u32 next(u32 room) { return next() & ~0u >> 8 * (4 - min(room, 4u)); }

 private:
  const u32* at_;
  u32 shift_;
  u32 held_;
};

GPUTOK_INLINE PieceKey read_key(const u32* words, u32 start, u32 length) {
  WordReader reader(words, start);
  const u64 first = reader.next(), second = reader.next();
  const u64 third = reader.next(), fourth = reader.next();
  const u64 low = first | second << 32, high = third | fourth << 32;
  const u64 partial = (1ull << 8 * (length % 8)) - 1;
  return {length < 8 ? low & partial : low, (length < 8 ? 0 : high & partial) | u64(length) << 56};
}

// A set of pieces. A slot names text that never changes, so one compare-and-swap fills it:
//
//   63       43 42      32 31        0
//   [  hash   ][ length  ][  start   ]      0 is empty
struct Claims {
  u64* slots;
  u32 count;

  // The start of the first copy of this piece to get here. Where the table is too full to tell,
  // the piece stands for itself, which costs only a second merge.
  GPUTOK_INLINE u32 first_copy(Text text, u32 start, u32 length) const {
    constexpr u32 kMaxProbes = 64, kLengthBits = 11;
    const u32* words = reinterpret_cast<const u32*>(text.bytes);
    const u32 hash = hash_text(words, start, length), label = hash << kLengthBits | length;
    u32 at = __umulhi(hash, count);
    for (u32 probe = 0; probe < min(kMaxProbes, count); ++probe) {
      // Reading first keeps the copies of a frequent piece from queueing on one atomic.
      u64 held = *static_cast<volatile u64*>(slots + at);
      if (!held) held = atomicCAS(slots + at, 0ull, u64(label) << 32 | start);
      if (!held) break;
      if (held >> 32 == label && same_text(words, start, u32(held), length)) return u32(held);
      at = at + 1 < count ? at + 1 : 0;
    }
    return start;
  }

  static GPUTOK_INLINE u32 hash_text(const u32* words, u32 start, u32 length) {
    WordReader reader(words, start);
    u32 hash = length * 0x85EBCA6Bu;
#pragma unroll 1
    for (u32 done = 0; done < length; done += 4) {
      hash = (hash ^ reader.next(length - done)) * 0x9E3779B1u;
      hash ^= hash >> 15;
    }
    return hash * 0x85EBCA6Bu;
  }

  static GPUTOK_INLINE bool same_text(const u32* words, u32 start, u32 other, u32 length) {
    WordReader left(words, start), right(words, other);
    u32 difference = 0;
#pragma unroll 1
    for (u32 done = 0; done < length; done += 4) {
      difference |= left.next(length - done) ^ right.next(length - done);
    }
    return !difference;
  }
};

// The pieces that start in one tile, dropped stretches included. It lives in shared memory.
struct TilePieces {
  static constexpr u32 kIsDropped = 1 << 14, kIsAdded = 1 << 15;

  uint4 text[kTileThreads + 1];
  u16 starts[kTileBytes];   // within the tile, with the two flags
  u16 missed[kTileBytes];   // numbers of pieces
  u16 firsts[kTileBytes];   // starts of first copies, laid out as in Misses
  u32 ranks[kTileThreads];  // a chunk's mask of starts, and above it the number of earlier pieces
  u32 last_stop;
  u32 missed_count;
  u32 first_counts[2];
  u32 first_places[2];

  GPUTOK_INLINE u32 start(u32 piece) const { return starts[piece] % kTileBytes; }
  GPUTOK_INLINE u32 length(u32 piece, u32 count) const {
    return (piece + 1 < count ? start(piece + 1) : last_stop) - start(piece);
  }

  // The number of the piece that starts at this byte.
  GPUTOK_INLINE u32 piece_at(u32 at) const {
    const u32 rank = ranks[at / kChunkBytes];
    return (rank >> kHigh) + __popc(rank & ((1u << at % kChunkBytes) - 1));
  }

  // The whole block calls this. It gives the number of pieces.
  GPUTOK_INLINE u32 list(Text whole, const u32* marks, const u32* tokens) {
    const u32 chunk = thread_index(), base = blockIdx.x * kTileBytes;
    const auto load = [&](u32 at) {
      return at < whole.chunks() ? whole.chunk(at) : make_uint4(0, 0, 0, 0);
    };
    text[threadIdx.x] = load(chunk);
    const bool exists = chunk < whole.chunks();
    const u32 own = exists ? marks[chunk] : 0;
    const u32 found = exists && tokens ? tokens[chunk] : 0, added = found & ~(found >> kHigh);
    const TileSum sum = sum_over_tile(__popc(own & kChunkMask));
    ranks[threadIdx.x] = sum.before << kHigh | (own & kChunkMask);
    u32 piece = sum.before;
    for (u32 left = own & kChunkMask; left;) {
      const u32 bit = take_bit(left);
      starts[piece++] =
          u16((threadIdx.x * kChunkBytes + bit) | (own >> (kHigh + bit) & 1) * kIsDropped |
              (added >> bit & 1) * kIsAdded);
    }
    if (threadIdx.x == 0) {
      text[kTileThreads] = load(chunk + kTileThreads);
      // Only the tile in which a long piece starts may look for its end, or the work is quadratic.
      if (sum.total) last_stop = next_start(marks, base + kTileBytes, whole.size) - base;
      missed_count = first_counts[kThreadMisses] = first_counts[kWarpMisses] = 0;
    }
    __syncthreads();
    return sum.total;
  }
};

// The piece's entry, or kNone if it misses.
GPUTOK_INLINE u32 look_up(PieceTable table, const TilePieces& tile, u32 start, u32 length) {
  if (length > kShortPieceBytes || !table.slots) return kNone;
  const PieceKey key = read_key(reinterpret_cast<const u32*>(tile.text), start, length);
  const PieceIds* found = table.find(key);
  if (!found) return kNone;
  const PieceIds held = *found;
  if (held.count == 1) return make_entry(kOneId, held.ids[0]);
  const u32 slot =
      u32((reinterpret_cast<const u8*>(found) - reinterpret_cast<const u8*>(table.slots)) /
          sizeof(PieceSlot));
  return make_entry(kFewIds, held.count << kSlotBits | slot);
}

// Tile t's entries start at `entries[t * kTileBytes]`. Without a table every piece misses, which
// finds the distinct pieces of a text. `claims` and the counts of `misses` must be zero.
extern "C" __global__ void __launch_bounds__(kTileThreads, 4)
    look_up_pieces(Text text, DocumentStarts documents, const u32* marks, const u32* tokens,
                   PieceTable table, Claims claims, Misses misses, uint2* host_spans, u32* answers,
                   u32* entries, u32* piece_counts, u32* document_pieces) {
  __shared__ TilePieces tile;
  const u32 base = blockIdx.x * kTileBytes, count = tile.list(text, marks, tokens);
  if (threadIdx.x == 0) piece_counts[blockIdx.x] = count;
  const u32 last = documents.tile_firsts[blockIdx.x + 1];
  for (u32 i = documents.tile_firsts[blockIdx.x] + threadIdx.x; i < last; i += kTileThreads) {
    document_pieces[i] = tile.piece_at(documents.starts[i] - base);
  }

  for (u32 piece = threadIdx.x; piece < count; piece += kTileThreads) {
    const u32 start = tile.start(piece), length = tile.length(piece, count);
    u32 entry;
    if (tile.starts[piece] & TilePieces::kIsAdded) {
      entry = make_entry(kAdded, answers[base + start]);
    } else if (tile.starts[piece] & TilePieces::kIsDropped) {
      entry = make_entry(kDropped, 0);
    } else if (length > kWarpPieceBytes) {
      entry = make_entry(kForHost, base + start);
      host_spans[atomicAdd(misses.counts + kHostMisses, 1u)] =
          make_uint2(base + start, base + start + length);
    } else {
      entry = look_up(table, tile, start, length);
    }
    if (entry == kNone) {
      tile.missed[atomicAdd(&tile.missed_count, 1u)] = u16(piece);
    } else {
      entries[base + piece] = entry;
    }
  }
  __syncthreads();

  // Misses are a small share of pieces. Gathered like this, they fill whole warps.
  for (u32 miss = threadIdx.x; miss < tile.missed_count; miss += kTileThreads) {
    const u32 piece = tile.missed[miss];
    const u32 start = tile.start(piece), length = tile.length(piece, count);
    const u32 first = claims.first_copy(text, base + start, length);
    entries[base + piece] = make_entry(kMissed, first);
    if (first != base + start) continue;
    answers[first] = length;
    const u32 solver = length <= kThreadPieceBytes ? kThreadMisses : kWarpMisses;
    const u32 index = atomicAdd(tile.first_counts + solver, 1u);
    tile.firsts[solver == kThreadMisses ? index : kTileBytes - 1 - index] = u16(start);
  }
  __syncthreads();

  if (threadIdx.x < 2 && tile.first_counts[threadIdx.x]) {
    tile.first_places[threadIdx.x] =
        atomicAdd(misses.counts + threadIdx.x, tile.first_counts[threadIdx.x]);
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < tile.first_counts[kThreadMisses]; i += kTileThreads) {
    misses.for_thread(tile.first_places[kThreadMisses] + i) = base + tile.firsts[i];
  }
  for (u32 i = threadIdx.x; i < tile.first_counts[kWarpMisses]; i += kTileThreads) {
    misses.for_warp(tile.first_places[kWarpMisses] + i) = base + tile.firsts[kTileBytes - 1 - i];
  }
}

}  // namespace gputok
