// Loops over a document as it arrives: transcoding, and the search for added tokens.

GPUTOK_INLINE bool is_surrogate(u32 point) { return (point & ~0x7FFu) == 0xD800; }

template <typename Unit>
GPUTOK_INLINE bool starts_surrogate_pair(const Unit* at, const Unit* end) {
  return (at[0] & ~0x3FFu) == 0xD800 && at + 1 < end && (at[1] & ~0x3FFu) == 0xDC00;
}

// As in tiktoken, a surrogate pair is joined and a lone half becomes U+FFFD.
template <typename Unit>
u8* transcode_units(const Unit* at, const Unit* end, u8* out, const u8* limit) {
  while (at < end) {
    transcode_run(at, end, out, limit);
    for (const Unit* stop = end - at > 8 ? at + 8 : end; at < stop; ++at) {
      u32 point = *at;
      if (starts_surrogate_pair(at, end)) {
        point = 0x10000 + ((point & 0x3FF) << 10 | (*++at & 0x3FF));
      } else if (is_surrogate(point)) {
        point = 0xFFFD;
      }
      if (point < 0x80) {
        *out++ = point;
        continue;
      }
      const int more = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
      *out++ = u8(0xFF80 >> more) | point >> 6 * more;
      for (int i = more; i--;) *out++ = 0x80 | (point >> 6 * i & 63);
    }
  }
  return out;
}

template <typename Unit>
size_t size_of_units(const Unit* at, const Unit* end) {
  constexpr ptrdiff_t kBlock = 4096;  // so that the sums fit narrow lanes
  size_t size = end - at;
  while (at < end) {
    const Unit* stop = end - at > kBlock ? at + kBlock : end;
    u16 extra = 0, surrogates = 0;
    for (const Unit* unit = at; unit < stop; ++unit) {
      const u32 point = *unit;
      extra += (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
      surrogates |= is_surrogate(point);
    }
    size += extra;
    for (; surrogates && at < stop; ++at) size -= 2 * starts_surrogate_pair(at, end);
    at = stop;
  }
  return size;
}

template <typename Function>
GPUTOK_INLINE auto with_units(const void* units, u32 width, Function function) {
  if (width == 1) return function(static_cast<const u8*>(units));
  if (width == 2) return function(static_cast<const u16*>(units));
  return function(static_cast<const u32*>(units));
}

u8* transcode(const void* units, size_t count, u32 width, u8* out, const u8* limit) {
  return with_units(units, width,
                    [&](auto* at) { return transcode_units(at, at + count, out, limit); });
}

size_t transcoded_size(const void* units, size_t count, u32 width) {
  return with_units(units, width, [&](auto* at) { return size_of_units(at, at + count); });
}

size_t find_opening(const Openings& openings, const u8* text, size_t from, size_t size) {
  for (; from < size; ++from) {
    from = skip_to_opening(openings, text, from, size);
    const u32 second = from + 1 < size ? text[from + 1] : 0;
    if (has_byte_pair(openings.pairs, text[from], second)) return from;
  }
  return size;
}
