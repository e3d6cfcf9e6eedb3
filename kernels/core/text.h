// UTF-8, the escapes of prepared text, and code point tables. See gputok/compiler/tables.py.
#pragma once

#include "base.h"

namespace gputok {

constexpr u8 kCutEscape = 0xFE;
constexpr u8 kTokenEscape = 0xFF;
constexpr u32 kTokenEscapeBytes = 5;

// What a split stage says about a byte.
constexpr u8 kStart = 1;
constexpr u8 kDrop = 2;

GPUTOK_INLINE bool is_continuation(u32 byte) { return (byte & 0xC0) == 0x80; }

GPUTOK_INLINE u32 character_bytes(u32 lead) {
  return lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

// The code point of the valid character that starts at `at`.
GPUTOK_INLINE u32 code_point(const u8* at) {
  const u32 lead = at[0];
  if (lead < 0x80) return lead;
  if (lead < 0xE0) return (lead & 31) << 6 | (at[1] & 63);
  if (lead < 0xF0) return (lead & 15) << 12 | (at[1] & 63) << 6 | (at[2] & 63);
  return (lead & 7) << 18 | (at[1] & 63) << 12 | (at[2] & 63) << 6 | (at[3] & 63);
}

// The number of the added token whose escape starts at `at`.
GPUTOK_INLINE u32 escaped_token(const u8* at) {
  return (at[1] & 63) | (at[2] & 63) << 6 | (at[3] & 63) << 12 | (at[4] & 63) << 18;
}

struct CodePointTable {
  const u16* blocks;
  const u8* values;

  GPUTOK_INLINE u8 operator[](u32 point) const {
    return values[u32(blocks[point >> 6]) << 6 | (point & 63)];
  }
};

}  // namespace gputok
