// Solves the distinct misses of a byte-level BPE model.
#include "../core/piece_table.h"
#include "merging.cuh"

namespace gputok {

// A model as merging.cuh describes it.
struct BytePairs {
  const u32* byte_symbols;
  u32 unknown_id;
  bool fuse_unknown;
  PairTable pairs;
  const u32* merged;
  LongPieceTable long_pieces;

  GPUTOK_INLINE u32 whole(const u8* bytes, u32 length) const {
    return length > kShortPieceBytes ? long_pieces.find(bytes, length) : kNone;
  }

  // The symbol that a piece's byte starts as, or kNone if it gives none.
  GPUTOK_INLINE u32 first_symbol(const u8* bytes, u32 at) const {
    const u32 id = byte_symbols[bytes[at]];
    if (id != kNone) return id;
    return fuse_unknown && at && byte_symbols[bytes[at - 1]] == kNone ? kNone : unknown_id;
  }

  template <u32 kLanes>
  GPUTOK_INLINE u32 start(const Merger<BytePairs, kLanes>& merger, const u8* bytes,
                          u32 length) const {
    const u32 lane = merger.lane;
    u32 places = 0;
    for (u32 done = 0; done < length; done += kLanes) {
      const u32 id = done + lane < length ? first_symbol(bytes, done + lane) : kNone;
      const u32 kept = kLanes > 1 ? __ballot_sync(kAllLanes, id != kNone) : id != kNone;
      if (id != kNone) merger.put(places + __popc(kept & ((1u << lane) - 1)), id);
      places += __popc(kept);
    }
    return places;
  }

  GPUTOK_INLINE u32 rank(u32 left, u32 right) const { return pairs.find(left, right); }
  GPUTOK_INLINE u32 merged_id(u32 rank, u32, u32) const { return merged[rank]; }
};

extern "C" __global__ void __launch_bounds__(kMergeThreads, 8)
    merge_misses(Text text, BytePairs model, Misses misses, u32* answers) {
  merge_all(text, model, misses, answers);
}

}  // namespace gputok
