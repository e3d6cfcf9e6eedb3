// A sub-batch as every kernel sees it. gputok/backends/gpu/geometry.py has the same sizes.
//
// A thread takes a *chunk* of 16 bytes and a block takes a *tile* of 256 chunks. What is known
// about a chunk's bytes is one word, holding two masks with a bit for each byte. In `marks`:
//
//   text    To be<|x|>  or       (<|x|> strips white space on its right)
//   low     1.1..1......1.       a piece, or a stretch of dropped text, starts here
//   high    .....1111111..       the byte is dropped
#pragma once

#include "../core/text.h"

namespace gputok {

constexpr u32 kWarp = 32;
constexpr u32 kAllLanes = 0xFFFFFFFFu;
constexpr u32 kTileThreads = 256;
constexpr u32 kChunkBytes = 16;
constexpr u32 kTileBytes = kTileThreads * kChunkBytes;
constexpr u32 kLow = 0, kHigh = 16;  // where a chunk's two masks lie in its word
constexpr u32 kChunkMask = 0xFFFF;

// The byte at `size` is always in a chunk. Zeros fill that chunk and one more.
struct Text {
  const u8* bytes;
  u32 size;

  GPUTOK_INLINE u32 chunks() const { return size / kChunkBytes + 1; }
  GPUTOK_INLINE uint4 chunk(u32 index) const {
    return reinterpret_cast<const uint4*>(bytes)[index];
  }
  GPUTOK_INLINE u32 word_after(u32 index) const {
    return reinterpret_cast<const u32*>(bytes)[4 * index + 4];
  }
};

// How many of the sorted `values` are at most `value`.
GPUTOK_INLINE u32 count_up_to(const u32* values, u32 count, u32 value) {
  u32 low = 0;
  while (low < count) {
    const u32 middle = (low + count) / 2;
    if (values[middle] <= value) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

struct DocumentStarts {
  const u32* starts;       // `count + 1` of them: the end of the text closes the last document
  const u32* tile_firsts;  // for each tile and one more, how many of `starts` lie before it
  const u8* rewritten;     // for each document; null if none was
  u32 count;

  GPUTOK_INLINE bool is_rewritten(u32 at) const {
    if (!rewritten) return false;
    const u32 first = tile_firsts[at / kTileBytes], last = tile_firsts[at / kTileBytes + 1];
    return rewritten[first + count_up_to(starts + first, last - first, at) - 1];
  }
};

GPUTOK_INLINE u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Removes the lowest bit of a mask that has one, and gives its position.
GPUTOK_INLINE u32 take_bit(u32& mask) {
  const u32 bit = __ffs(mask) - 1;
  mask &= mask - 1;
  return bit;
}

GPUTOK_INLINE bool has_bit(const u32* words, u32 half, u32 at) {
  return words[at / kChunkBytes] >> (half + at % kChunkBytes) & 1;
}

GPUTOK_INLINE void set_bits(u32* words, u32 half, u32 start, u32 stop) {
  while (start < stop) {
    const u32 count = min(stop - start, kChunkBytes - start % kChunkBytes);
    atomicOr(words + start / kChunkBytes, ((1u << count) - 1) << (half + start % kChunkBytes));
    start += count;
  }
}

// The first start in [at, limit), or else `limit`.
GPUTOK_INLINE u32 next_start(const u32* marks, u32 at, u32 limit) {
  while (at < limit) {
    const u32 starts = (marks[at / kChunkBytes] & kChunkMask) >> at % kChunkBytes;
    if (starts) return min(limit, at + u32(__ffs(starts)) - 1);
    at += kChunkBytes - at % kChunkBytes;
  }
  return limit;
}

// The sum over this lane and those before it. The whole warp must call this.
GPUTOK_INLINE u32 sum_up_to_lane(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < kWarp; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % kWarp >= distance) value += earlier;
  }
  return value;
}

struct TileSum {
  u32 before;  // over the threads before this one
  u32 total;
};

// Every thread of a tile's block must call this. It is also a barrier.
GPUTOK_INLINE TileSum sum_over_tile(u32 value) {
  __shared__ u32 warp_totals[kTileThreads / kWarp];
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const u32 running = sum_up_to_lane(value);
  __syncthreads();  // the previous call may still be reading
  if (lane == kWarp - 1) warp_totals[warp] = running;
  __syncthreads();
  TileSum sum{running - value, 0};
#pragma unroll
  for (u32 other = 0; other < kTileThreads / kWarp; ++other) {
    const u32 total = warp_totals[other];
    sum.total += total;
    if (other < warp) sum.before += total;
  }
  return sum;
}

}  // namespace gputok
