// A read-only hash table from two 21-bit numbers to a 22-bit one, in 8 bytes a slot.
#pragma once

#include "base.h"

namespace gputok {

//   63        43 42       22 21        0
//   [   left   ][   right   ][  value  ]
constexpr u32 kPairValueBits = 22;
constexpr u32 kPairSideBits = 21;
constexpr u32 kPairValueMask = (1u << kPairValueBits) - 1;
constexpr u64 kEmptyPair = ~0ull;

GPUTOK_INLINE u64 pair_key(u32 left, u32 right) { return u64(left) << kPairSideBits | right; }

GPUTOK_INLINE u32 pair_hash(u64 key) { return u32(key * 0x9E3779B97F4A7C15ull >> 40); }

struct PairTable {
  const u64* slots;
  u32 mask;  // slots - 1; at least one slot is empty

  // The value, or kNone.
  GPUTOK_INLINE u32 find(u32 left, u32 right) const {
    const u64 key = pair_key(left, right);
    for (u32 at = pair_hash(key);; ++at) {
      const u64 slot = slots[at & mask];
      if (slot >> kPairValueBits == key) return u32(slot) & kPairValueMask;
      if (slot == kEmptyPair) return kNone;
    }
  }
};

}  // namespace gputok
