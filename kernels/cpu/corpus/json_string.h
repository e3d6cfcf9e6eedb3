// Unescapes and checks one JSON string.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "core/base.h"

namespace gputok::json {

// How far one step of `copy_common` may read and write: a window of 64 bytes, the rest of an escape
// that starts in its last byte, and a copy of 64 bytes from there.
constexpr int kSlack = 64 + 1 + 64;

GPUTOK_INLINE bool is_plain(u8 byte) {
  return byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\';
}

// One bit for each of 64 bytes that is not plain.
GPUTOK_INLINE u64 special_bits(const u8* at) {
  u64 bits = 0;
#if defined(__SSE2__)
  for (int i = 0; i < 64; i += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at + i));
    const __m128i marks = _mm_or_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')),
                                       _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
    // The comparison is signed, so it finds both control characters and bytes above 127.
    const __m128i outside = _mm_cmplt_epi8(bytes, _mm_set1_epi8(0x20));
    bits |= u64(_mm_movemask_epi8(_mm_or_si128(marks, outside))) << i;
  }
#else
  static_assert(std::endian::native == std::endian::little);
  constexpr u64 kOnes = 0x0101010101010101;
  for (int i = 0; i < 64; i += 8) {
    u64 word;
    std::memcpy(&word, at + i, 8);
    // Each sum sets a byte's top bit if it passes one test. Seven-bit bytes never carry.
    const u64 low = word & kOnes * 0x7F;
    const u64 plain = (low + kOnes * 0x60) & ((low ^ kOnes * '"') + kOnes * 0x7F) &
                      ((low ^ kOnes * '\\') + kOnes * 0x7F) & ~word;
    bits |= ((~plain >> 7 & kOnes) * 0x0102040810204080 >> 56) << i;
  }
#endif
  return bits;
}

// What the letter after a backslash stands for, or 0.
constexpr std::array<u8, 256> kEscapes = [] {
  std::array<u8, 256> table{};
  const char letters[] = "\"\\/bfnrt", values[] = "\"\\/\b\f\n\r\t";
  for (int i = 0; i < 8; ++i) table[letters[i]] = values[i];
  return table;
}();

// The code unit of the \uXXXX at `at`, or kNone.
GPUTOK_INLINE u32 code_unit(const u8* at, const u8* end) {
  if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return kNone;
  u32 unit = 0;
  for (int i = 2; i < 6; ++i) {
    const u32 digit = at[i] - u32('0'), letter = (at[i] | 32) - u32('a');
    if (digit > 9 && letter > 5) return kNone;
    unit = unit << 4 | (digit <= 9 ? digit : letter + 10);
  }
  return unit;
}

GPUTOK_INLINE bool copy_unicode_escape(const u8*& at, const u8* end, u8*& out) {
  u32 point = code_unit(at, end);
  if (point == kNone) return false;
  at += 6;
  if (point - 0xD800 < 0x800) {
    const u32 low = code_unit(at, end) - 0xDC00;
    if (point >= 0xDC00 || low >= 0x400) return false;
    point = 0x10000 + ((point - 0xD800) << 10 | low);
    at += 6;
  }
  const int extra = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  constexpr u8 kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  *out++ = kLeads[extra] | point >> 6 * extra;
  for (int i = extra - 1; i >= 0; --i) *out++ = 0x80 | (point >> 6 * i & 63);
  return true;
}

// Copies one character of two to four bytes, unless it is overlong, a surrogate or too large.
GPUTOK_INLINE bool copy_character(const u8*& at, const u8* end, u8*& out) {
  const u8 lead = *at;
  const int size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (lead < 0xC2 || lead > 0xF4 || end - at < size) return false;
  const u8 least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const u8 most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (at[1] < least || at[1] > most) return false;
  *out++ = *at++;
  for (int i = 1; i < size; ++i) {
    if ((*at & 0xC0) != 0x80) return false;
    *out++ = *at++;
  }
  return true;
}

// Copies plain bytes and two-byte escapes, and stops at anything else or near `end`.
GPUTOK_INLINE void copy_common(const u8*& at, const u8* end, u8*& out) {
  while (end - at >= kSlack) {
    const u8* window = at;
    u64 bits = special_bits(window);
    std::memcpy(out, at, 64);
    while (bits) {
      const int index = std::countr_zero(bits);
      out += window + index - at;
      at = window + index;
      const u8 value = kEscapes[at[1]];
      if (*at != '\\' || !value) return;
      *out++ = value;
      at += 2;
      std::memcpy(out, at, 64);
      bits &= ~(u64(3) << index);
    }
    if (at < window + 64) {
      out += window + 64 - at;
      at = window + 64;
    }
  }
}

// Reads from after the opening quote to after the closing one. False for a string that is invalid
// or holds half a surrogate pair. `out` never advances further than `at` does.
inline bool copy_string(const u8*& from, const u8* end, u8*& to) {
  const u8* at = from;
  u8* out = to;
  while (at < end) {
    if (*at == '"') {
      from = at + 1;
      to = out;
      return true;
    }
    if (is_plain(*at)) {
      *out++ = *at++;
      if (at < end && *at < 0x80) copy_common(at, end, out);
    } else if (*at != '\\') {
      if (!copy_character(at, end, out)) return false;
    } else if (end - at >= 2 && kEscapes[at[1]]) {
      *out++ = kEscapes[at[1]];
      at += 2;
    } else if (!copy_unicode_escape(at, end, out)) {
      return false;
    }
  }
  return false;
}

}  // namespace gputok::json
