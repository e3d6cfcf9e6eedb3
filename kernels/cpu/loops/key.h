// A short piece's key in two loads, for text that has slack after it.
#pragma once

#include "core/piece_table.h"

namespace gputok {

struct KeyMasks {
  struct alignas(32) {
    u64 low, high, length;
  } of[kShortPieceBytes + 2] = {};

  constexpr KeyMasks() {
    for (u32 length = 1; length <= kShortPieceBytes; ++length) {
      of[length].low = length < 8 ? (1ull << 8 * length) - 1 : ~0ull;
      of[length].high = length > 8 ? (1ull << 8 * (length - 8)) - 1 : 0;
      of[length].length = u64(length) << 56;
    }
    of[kShortPieceBytes + 1].length = u64(kShortPieceBytes + 1) << 56;
  }
};
constexpr KeyMasks kKeyMasks;

// piece_key(). All longer pieces get one key, which no table holds.
GPUTOK_INLINE PieceKey load_key(const u8* bytes, u32 length) {
  const auto& masks = kKeyMasks.of[length > kShortPieceBytes ? kShortPieceBytes + 1 : length];
  u64 low, high;
  __builtin_memcpy(&low, bytes, 8);
  __builtin_memcpy(&high, bytes + 8, 8);
  return {low & masks.low, (high & masks.high) | masks.length};
}

}  // namespace gputok
