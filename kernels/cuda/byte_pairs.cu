// Solves the distinct misses of a byte-level BPE model. pieces.cuh says where the answers go.
#include "../core/pair_table.h"
#include "../core/piece_table.h"
#include "pieces.cuh"

namespace gputok {

constexpr u32 kMergeThreads = 128;
constexpr u32 kMergeSymbols = kMergeThreads * kThreadPieceBytes;  // in a block's shared memory
constexpr u32 kMergeWarps = kMergeSymbols / kWarpPieceBytes;      // long pieces that fit there
constexpr u32 kPlaceBits = 10;
static_assert(kWarpPieceBytes <= 1u << kPlaceBits && kPlaceBits + kPairValueBits <= 32);

struct BytePairs {
  const u32* byte_symbols;
  u32 unknown_id;
  bool fuse_unknown;
  PairTable pairs;
  const u32* merged;
  LongPieceTable long_pieces;

  // The symbol that a piece's byte starts as, or kNone if it gives none.
  GPUTOK_INLINE u32 first_symbol(const u8* bytes, u32 at) const {
    const u32 id = byte_symbols[bytes[at]];
    if (id != kNone) return id;
    return fuse_unknown && at && byte_symbols[bytes[at - 1]] == kNone ? kNone : unknown_id;
  }

  // Orders merges: the lowest rank first, and of equal ranks the leftmost.
  GPUTOK_INLINE u32 priority(u32 left, u32 right, u32 place) const {
    const u32 rank = pairs.find(left & kIdMask, right & kIdMask);
    return rank == kNone ? kNone : rank << kPlaceBits | place;
  }
};

// Merges one piece with one lane or with a whole warp.
//
// Symbols never move. The first and last place of each hold its id and, above that, how many places
// it covers, which leads to both neighbours. Its first place also has the priority of merging it
// with the next symbol.
template <u32 kLanes>
struct Merger {
  // Lone threads interleave their places, so that each keeps to its own bank.
  static constexpr u32 kStride = kLanes == 1 ? kMergeThreads : 1;

  const BytePairs& model;
  u32* symbols;
  u32* priorities;
  u32 lane;

  GPUTOK_INLINE u32& symbol(u32 place) const { return symbols[place * kStride]; }
  GPUTOK_INLINE u32& priority(u32 place) const { return priorities[place * kStride]; }
  GPUTOK_INLINE u32 width(u32 place) const { return symbol(place) >> kIdBits; }
  GPUTOK_INLINE void meet() const {
    if (kLanes > 1) __syncwarp();
  }

  // Gives the number of places.
  GPUTOK_INLINE u32 load(const u8* bytes, u32 length) const {
    u32 places = 0;
    for (u32 done = 0; done < length; done += kLanes) {
      const u32 id = done + lane < length ? model.first_symbol(bytes, done + lane) : kNone;
      const u32 kept = kLanes > 1 ? __ballot_sync(kAllLanes, id != kNone) : id != kNone;
      if (id != kNone) symbol(places + __popc(kept & ((1u << lane) - 1))) = id | 1u << kIdBits;
      places += __popc(kept);
    }
    meet();
    for (u32 place = lane; place < places; place += kLanes) {
      priority(place) =
          place + 1 < places ? model.priority(symbol(place), symbol(place + 1), place) : kNone;
    }
    meet();
    return places;
  }

  GPUTOK_INLINE u32 best_priority(u32 places) const {
    u32 best = kNone;
#pragma unroll 4
    for (u32 place = lane; place < places; place += kLanes) best = min(best, priority(place));
    return kLanes > 1 ? __reduce_min_sync(kAllLanes, best) : best;
  }

  // One side of a merge. The two sides touch different words, so two lanes can do them at once.
  GPUTOK_INLINE void join(bool left_side, u32 place, u32 id, u32 places) const {
    u32 left = id, right = id;
    if (left_side) {
      if (place == 0) return;
      left = symbol(place - 1);
      place -= left >> kIdBits;
    } else {
      const u32 second = place + width(place), stop = second + width(second);
      symbol(place) = symbol(stop - 1) = id | (stop - place) << kIdBits;
      priority(place) = priority(second) = kNone;
      if (stop == places) return;
      right = symbol(stop);
    }
    priority(place) = model.priority(left, right, place);
  }

  GPUTOK_INLINE void solve(const u8* bytes, u32* answer) const {
    const u32 length = *answer;
    u32 whole = kNone;
    if (lane == 0 && length > kShortPieceBytes) whole = model.long_pieces.find(bytes, length);
    if (kLanes > 1) whole = __shfl_sync(kAllLanes, whole, 0);
    meet();
    if (whole != kNone) {
      if (lane == 0) *answer = whole | 1u << kIdBits;
      return;
    }

    const u32 places = load(bytes, length);
    for (u32 best; (best = best_priority(places)) != kNone;) {
      meet();
      for (u32 side = lane; side < 2; side += kLanes) {
        join(side, best % (1u << kPlaceBits), model.merged[best >> kPlaceBits], places);
      }
      meet();
    }
    if (lane != 0) return;
    u32 count = 0;
    for (u32 place = 0; place < places; place += width(place), ++count) {
      if (count) answer[count] = symbol(place) & kIdMask;
    }
    *answer = count ? (symbol(0) & kIdMask) | count << kIdBits : 0;
  }
};

// The first half of the blocks takes the long pieces, since those finish last.
extern "C" __global__ void __launch_bounds__(kMergeThreads, 8)
    merge_misses(Text text, BytePairs model, Misses misses, u32* answers) {
  __shared__ u32 symbols[kMergeSymbols];
  __shared__ u32 priorities[kMergeSymbols];
  const u32 blocks = gridDim.x / 2;
  if (blockIdx.x < blocks) {
    const u32 warp = threadIdx.x / kWarp, count = misses.counts[kWarpMisses];
    if (warp >= kMergeWarps) return;
    const u32 first = warp * kWarpPieceBytes;
    const Merger<kWarp> merger{model, symbols + first, priorities + first, threadIdx.x % kWarp};
    for (u32 i = blockIdx.x * kMergeWarps + warp; i < count; i += blocks * kMergeWarps) {
      const u32 start = misses.for_warp(i);
      merger.solve(text.bytes + start, answers + start);
    }
  } else {
    const u32 count = misses.counts[kThreadMisses], threads = blocks * kMergeThreads;
    const Merger<1> merger{model, symbols + threadIdx.x, priorities + threadIdx.x, 0};
    for (u32 i = thread_index() - threads; i < count; i += threads) {
      const u32 start = misses.for_thread(i);
      merger.solve(text.bytes + start, answers + start);
    }
  }
}

}  // namespace gputok
