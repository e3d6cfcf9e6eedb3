// Merges the distinct misses of any BPE model. pieces.cuh says where the answers go.
//
// A model has these methods:
//
//   whole(bytes, length)         the id of a piece that skips merging, or kNone
//   start(merger, bytes, length) fills the merger's places, and gives their number to every lane
//   rank(left, right)            of merging two symbols, or kNone
//   merged_id(rank, left, right) the symbol that this gives
#pragma once

#include "../core/pair_table.h"
#include "pieces.cuh"

namespace gputok {

constexpr u32 kMergeThreads = 128;
constexpr u32 kMergeSymbols = kMergeThreads * kThreadPieceBytes;  // in a block's shared memory
constexpr u32 kMergeWarps = kMergeSymbols / kWarpPieceBytes;      // long pieces that fit there
constexpr u32 kPlaceBits = 10;
static_assert(kWarpPieceBytes <= 1u << kPlaceBits && kPlaceBits + kPairValueBits <= 32);

// Merges one piece with one lane or with a whole warp.
//
// Symbols never move. The first and last place of each hold its id and, above that, how many places
// it covers, which leads to both neighbours. Its first place also has the priority of merging it
// with the next symbol.
template <typename Model, u32 kLanes>
struct Merger {
  // Lone threads interleave their places, so that each keeps to its own bank.
  static constexpr u32 kStride = kLanes == 1 ? kMergeThreads : 1;

  const Model& model;
  u32* symbols;
  u32* priorities;
  u32 lane;

  GPUTOK_INLINE u32& symbol(u32 place) const { return symbols[place * kStride]; }
  GPUTOK_INLINE u32& priority(u32 place) const { return priorities[place * kStride]; }
  GPUTOK_INLINE u32 width(u32 place) const { return symbol(place) >> kIdBits; }
  GPUTOK_INLINE void put(u32 place, u32 id) const { symbol(place) = id | 1u << kIdBits; }
  GPUTOK_INLINE void meet() const {
    if (kLanes > 1) __syncwarp();
  }
  GPUTOK_INLINE u32 from_first_lane(u32 value) const {
    return kLanes > 1 ? __shfl_sync(kAllLanes, value, 0) : value;
  }

  // Orders merges: the lowest rank first, and of equal ranks the leftmost.
  GPUTOK_INLINE u32 priority_of(u32 left, u32 right, u32 place) const {
    const u32 rank = model.rank(left & kIdMask, right & kIdMask);
    return rank == kNone ? kNone : rank << kPlaceBits | place;
  }

  // Gives the number of places.
  GPUTOK_INLINE u32 load(const u8* bytes, u32 length) const {
    const u32 places = model.start(*this, bytes, length);
    meet();
    for (u32 place = lane; place < places; place += kLanes) {
      priority(place) =
          place + 1 < places ? priority_of(symbol(place), symbol(place + 1), place) : kNone;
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
    priority(place) = priority_of(left, right, place);
  }

  GPUTOK_INLINE void solve(const u8* bytes, u32* answer) const {
    const u32 length = *answer;
    const u32 whole = from_first_lane(lane == 0 ? model.whole(bytes, length) : kNone);
    meet();
    if (whole != kNone) {
      if (lane == 0) *answer = whole | 1u << kIdBits;
      return;
    }

    const u32 places = load(bytes, length);
    for (u32 best; (best = best_priority(places)) != kNone;) {
      const u32 place = best % (1u << kPlaceBits);
      const u32 id = model.merged_id(best >> kPlaceBits, symbol(place) & kIdMask,
                                     symbol(place + width(place)) & kIdMask);
      meet();
      for (u32 side = lane; side < 2; side += kLanes) join(side, place, id, places);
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

// The body of a kernel with kMergeThreads threads and an even number of blocks. The first half of
// them takes the long pieces, since those finish last.
template <typename Model>
GPUTOK_INLINE void merge_all(Text text, const Model& model, Misses misses, u32* answers) {
  __shared__ u32 symbols[kMergeSymbols];
  __shared__ u32 priorities[kMergeSymbols];
  const u32 blocks = gridDim.x / 2;
  if (blockIdx.x < blocks) {
    const u32 warp = threadIdx.x / kWarp, count = misses.counts[kWarpMisses];
    if (warp >= kMergeWarps) return;
    const u32 first = warp * kWarpPieceBytes, lane = threadIdx.x % kWarp;
    const Merger<Model, kWarp> merger{model, symbols + first, priorities + first, lane};
    for (u32 i = blockIdx.x * kMergeWarps + warp; i < count; i += blocks * kMergeWarps) {
      const u32 start = misses.for_warp(i);
      merger.solve(text.bytes + start, answers + start);
    }
  } else {
    const u32 count = misses.counts[kThreadMisses], threads = blocks * kMergeThreads;
    const Merger<Model, 1> merger{model, symbols + threadIdx.x, priorities + threadIdx.x, 0};
    for (u32 i = thread_index() - threads; i < count; i += threads) {
      const u32 start = misses.for_thread(i);
      merger.solve(text.bytes + start, answers + start);
    }
  }
}

}  // namespace gputok
