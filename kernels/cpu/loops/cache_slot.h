// A slot of the piece cache, and its key.
#pragma once

#include "core/base.h"

namespace gputok {

constexpr u32 kKeyBytes = 16;

// A piece of up to kKeyBytes is its own key: its bytes inverted, then zeros. Text has no FF byte,
// so the zeros tell the length, and no such key starts with a zero. These do:
//
//   00 00 00 00 ...      an empty slot
//   00 FF 00 00 ...      a slot that is being written
//   00 00 xx 00 ...      what the first probe asks for a longer piece; never stored
//   00 <length> <hash>   a longer piece, whose bytes are in a record
struct alignas(16) CacheKey {
  u64 low, high;  // `low` is written last
};
constexpr u64 kBeingWritten = 0xFF00;

// Up to five ids of 24 bits, then their count. With a count of 0 it may be a RecordPlace.
struct alignas(16) PackedIds {
  u8 bytes[15];
  u8 count;
};
constexpr u32 kPackedIds = 5;

struct alignas(32) CacheSlot {
  CacheKey key;
  PackedIds value;
};

struct CacheKeyMasks {
  CacheKey of[kKeyBytes + 2] = {};  // by length; the last is for all longer pieces

  constexpr CacheKeyMasks() {
    for (u32 length = 1; length <= kKeyBytes; ++length) {
      of[length].low = length < 8 ? (1ull << 8 * length) - 1 : ~0ull;
      of[length].high = length > 8 ? ~0ull >> 8 * (kKeyBytes - length) : 0;
    }
    of[kKeyBytes + 1].low = 0xFF0000;
  }
};
constexpr CacheKeyMasks kCacheKeyMasks;

// `bytes` has slack after it.
GPUTOK_INLINE CacheKey first_probe_key(const u8* bytes, u32 length) {
  const CacheKey& mask = kCacheKeyMasks.of[length > kKeyBytes ? kKeyBytes + 1 : length];
  CacheKey key;
  __builtin_memcpy(&key, bytes, sizeof key);
  return {~key.low & mask.low, ~key.high & mask.high};
}

// One for each 32-bit word of a key, because vector units multiply that width.
constexpr u32 kKeyFactors[4] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F};

// Only its top bits depend on every byte.
GPUTOK_INLINE u32 cache_hash(CacheKey key) {
  return u32(key.low) * kKeyFactors[0] + u32(key.low >> 32) * kKeyFactors[1] +
         u32(key.high) * kKeyFactors[2] + u32(key.high >> 32) * kKeyFactors[3];
}

}  // namespace gputok
