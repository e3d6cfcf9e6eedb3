// The thin layer in AVX2. portable.cpp says what each function does.
#include "cpu/loops/loops.h"

#if !defined(__AVX2__)

const gputok::Loops* gputok::avx2_loops() { return nullptr; }

#else

#include <immintrin.h>

#include <cstring>

namespace gputok {
namespace {

using Vector = __m256i;

GPUTOK_INLINE Vector load(const void* at) {
  return _mm256_loadu_si256(static_cast<const Vector*>(at));
}
GPUTOK_INLINE __m128i load_half(const void* at) {
  return _mm_loadu_si128(static_cast<const __m128i*>(at));
}
GPUTOK_INLINE Vector load_twice(const void* at) {
  return _mm256_broadcastsi128_si256(load_half(at));
}
GPUTOK_INLINE void store(void* at, Vector value) {
  _mm256_storeu_si256(static_cast<Vector*>(at), value);
}
GPUTOK_INLINE void store_half(void* at, __m128i value) {
  _mm_storeu_si128(static_cast<__m128i*>(at), value);
}

// One instruction where compilers use three, in a loop that has only two others.
GPUTOK_INLINE size_t with_low_byte(size_t entry, const u8& byte) {
  asm("movb %1, %b0" : "+q"(entry) : "m"(byte));
  return entry;
}

template <int Bit>
GPUTOK_INLINE u64 gather_bits(const u8* bytes) {
  const u32 low = _mm256_movemask_epi8(_mm256_slli_epi16(load(bytes), 7 - Bit));
  const u32 high = _mm256_movemask_epi8(_mm256_slli_epi16(load(bytes + 32), 7 - Bit));
  return u64(high) << 32 | low;
}

template <bool Ascii>
GPUTOK_INLINE void classify_bytes(const u8* table, const u8* text, u64 hard, u8* columns) {
  const Vector which_byte = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202,  //
                                               0x0303030303030303);
  const Vector which_bit = _mm256_set1_epi64x(0x8040201008040201);
  for (int half = 0; half < 64; half += 32) {
    const Vector spread = _mm256_shuffle_epi8(_mm256_set1_epi32(u32(hard >> half)), which_byte);
    Vector found = _mm256_min_epu8(spread & which_bit, _mm256_set1_epi8(1));
    Vector rest = load(text + half);
    // Row by row of 16: adding 0x70 sets the top bit, which shuffles in 0, outside the row.
    for (int row = 0; row < (Ascii ? 128 : 256); row += 16) {
      const Vector index = _mm256_adds_epu8(rest, _mm256_set1_epi8(0x70));
      found |= _mm256_shuffle_epi8(load_twice(table + row), index);
      rest = _mm256_sub_epi8(rest, _mm256_set1_epi8(16));
    }
    store(columns + half, found);
  }
}

struct BitPlaces {
  u8 of[256][8] = {};
  constexpr BitPlaces() {
    for (int bits = 0; bits < 256; ++bits) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (bits >> bit & 1) of[bits][count++] = bit;
      }
    }
  }
};
constexpr BitPlaces kBitPlaces;

GPUTOK_INLINE u32* list_byte(u32 bits, Vector base, u32* out) {
  const auto* places = reinterpret_cast<const __m128i*>(kBitPlaces.of[bits]);
  store(out, _mm256_add_epi32(base, _mm256_cvtepu8_epi32(_mm_loadl_epi64(places))));
  return out + __builtin_popcount(bits);
}

GPUTOK_INLINE u32* list_word(u64 bits, u32 base, u32* out) {
  Vector at = _mm256_set1_epi32(base);
  for (int i = 0; i < 8; ++i, bits >>= 8) {
    out = list_byte(bits & 255, at, out);
    at = _mm256_add_epi32(at, _mm256_set1_epi32(8));
  }
  return out;
}

GPUTOK_INLINE size_t skip_to_opening(const Openings& openings, const u8* text, size_t from,
                                     size_t size) {
  const Vector nibble = _mm256_set1_epi8(15);
  for (; from + 33 <= size; from += 32) {
    Vector alive = _mm256_set1_epi8(-1);
    for (int i = 0; i < 2; ++i) {
      const Vector bytes = load(text + from + i);
      const Vector high = _mm256_srli_epi16(bytes, 4) & nibble;
      alive &= _mm256_shuffle_epi8(load_twice(openings.nibbles[2 * i]), bytes & nibble);
      alive &= _mm256_shuffle_epi8(load_twice(openings.nibbles[2 * i + 1]), high);
    }
    const u32 found = ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(alive, _mm256_setzero_si256()));
    if (found) return from + __builtin_ctz(found);
  }
  return from;
}

// For four characters in 32-bit lanes: the bytes to keep, by which of them have a second byte
// (low nibble) and a third (high nibble).
struct Squeezes {
  u8 of[256][16] = {};
  constexpr Squeezes() {
    for (int shape = 0; shape < 256; ++shape) {
      for (int lane = 0, count = 0; lane < 4; ++lane) {
        const int bytes = 1 + (shape >> lane & 1) + (shape >> (4 + lane) & 1);
        for (int i = 0; i < bytes; ++i) of[shape][count++] = 4 * lane + i;
      }
    }
  }
};
constexpr Squeezes kSqueezes;

template <typename Unit>
GPUTOK_INLINE Vector load_points(const Unit* at) {
  if constexpr (sizeof(Unit) == 4) return load(at);
  if constexpr (sizeof(Unit) == 2) return _mm256_cvtepu16_epi32(load_half(at));
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)));
}

template <typename Unit>
GPUTOK_INLINE void transcode_run(const Unit*& at, const Unit* end, u8*& out, const u8* limit) {
  const auto all = [](int value) { return _mm256_set1_epi32(value); };
  const auto lanes = [](Vector mask) { return _mm256_movemask_ps(_mm256_castsi256_ps(mask)); };
  while (end - at >= 16 && limit - out >= 64) {
    const Vector both[2] = {load_points(at), load_points(at + 8)};
    if (_mm256_testz_si256(both[0] | both[1], all(~0x7F))) {
      const Vector words = _mm256_permute4x64_epi64(_mm256_packus_epi32(both[0], both[1]), 0xD8);
      store_half(
          out, _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
      at += 16, out += 16;
      continue;
    }
    for (const Vector points : both) {
      const Vector surrogate = _mm256_cmpeq_epi32(points & all(~0x7FF), all(0xD800));
      if (!_mm256_testz_si256(surrogate | points, all(~0xFFFF))) return;
      const Vector has_second = _mm256_cmpgt_epi32(points, all(0x7F));
      const Vector has_third = _mm256_cmpgt_epi32(points, all(0x7FF));
      const Vector last = points & all(63), middle = _mm256_srli_epi32(points, 6);
      const Vector two = middle | _mm256_slli_epi32(last, 8) | all(0x80C0);
      const Vector three = _mm256_srli_epi32(points, 12) | _mm256_slli_epi32(middle & all(63), 8) |
                           _mm256_slli_epi32(last, 16) | all(0x8080E0);
      const Vector bytes =
          _mm256_blendv_epi8(_mm256_blendv_epi8(points, two, has_second), three, has_third);
      const u32 seconds = lanes(has_second), thirds = lanes(has_third);
      const u32 low = (seconds & 15) | (thirds & 15) << 4, high = seconds >> 4 | (thirds & 0xF0);
      store_half(out,
                 _mm_shuffle_epi8(_mm256_castsi256_si128(bytes), load_half(kSqueezes.of[low])));
      out += 4 + __builtin_popcount(low);
      store_half(
          out, _mm_shuffle_epi8(_mm256_extracti128_si256(bytes, 1), load_half(kSqueezes.of[high])));
      out += 4 + __builtin_popcount(high);
      at += 8;
    }
  }
}

GPUTOK_INLINE void load_keys(const u8* text, const u32* starts, CacheKey* keys) {
  const Vector lengths = _mm256_sub_epi32(load(starts + 1), load(starts));
  alignas(32) volatile u32 masks[8];  // loading each is cheaper than extracting it
  *reinterpret_cast<volatile Vector*>(masks) =
      _mm256_slli_epi32(_mm256_min_epu32(lengths, _mm256_set1_epi32(kKeyBytes + 1)), 4);
  for (int i = 0; i < 8; ++i) {
    const u8* mask = reinterpret_cast<const u8*>(kCacheKeyMasks.of) + masks[i];
    store_half(keys + i, _mm_andnot_si128(load_half(text + starts[i]), load_half(mask)));
  }
}

GPUTOK_INLINE void place_keys(const CacheKey* keys, u32 shift, u32* places) {
  const auto products = [&](int i) {
    return _mm256_mullo_epi32(load(keys + i), load_twice(kKeyFactors));
  };
  const Vector sums = _mm256_hadd_epi32(_mm256_hadd_epi32(products(0), products(2)),
                                        _mm256_hadd_epi32(products(4), products(6)));
  const Vector hashes =
      _mm256_permutevar8x32_epi32(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  store(places, _mm256_slli_epi32(_mm256_srlv_epi32(hashes, _mm256_set1_epi32(shift)), 5));
}

// With AVX an aligned load of 16 bytes is atomic, and x86 keeps loads in order.
GPUTOK_INLINE bool holds_key(const CacheSlot* slot, const CacheKey& key) {
  const __m128i held = _mm_load_si128(reinterpret_cast<const __m128i*>(&slot->key));
  const int same = _mm_movemask_epi8(_mm_cmpeq_epi8(held, load_half(&key)));
  asm volatile("" ::"r"(same) : "memory");
  return same == 0xFFFF;
}

GPUTOK_INLINE size_t select(bool condition, size_t yes, size_t no) {
  return __builtin_expect_with_probability(condition, true, 0.5) ? yes : no;
}

GPUTOK_INLINE u32* list_repeats(const u32* values, u32 base, u32* out) {
  const Vector same = _mm256_cmpeq_epi32(load(values), load(values + 1));
  return list_byte(_mm256_movemask_ps(_mm256_castsi256_ps(same)), _mm256_set1_epi32(base), out);
}

GPUTOK_INLINE void unpack_ids(const PackedIds& packed, u32* ids) {
  const Vector spread = _mm256_setr_epi32(0x80020100, 0x80050403, 0x80080706, 0x800B0A09,  //
                                          0x800E0D0C, -1, -1, -1);
  store(ids, _mm256_shuffle_epi8(load_twice(&packed), spread));
}

template <u32 Count>
GPUTOK_INLINE u32 least(const u32* values) {
  Vector best = load(values);
  for (u32 i = 8; i < Count; i += 8) best = _mm256_min_epu32(best, load(values + i));
  __m128i half = _mm_min_epu32(_mm256_castsi256_si128(best), _mm256_extracti128_si256(best, 1));
  half = _mm_min_epu32(half, _mm_shuffle_epi32(half, 0x4E));
  return _mm_cvtsi128_si32(_mm_min_epu32(half, _mm_shuffle_epi32(half, 0xB1)));
}

GPUTOK_INLINE u32 first_equal(const u32* values, u32 value) {
  const Vector wanted = _mm256_set1_epi32(value);
  const u32 low = _mm256_movemask_epi8(_mm256_cmpeq_epi32(load(values), wanted));
  const u32 high = _mm256_movemask_epi8(_mm256_cmpeq_epi32(load(values + 8), wanted));
  return __builtin_ctzll(u64(high) << 32 | low) / 4;
}

// Four slots at once, so that whether the pair is there decides no branch.
GPUTOK_INLINE u32 find_rank(const PairTable& pairs, u64 key, u32 home) {
  if (__builtin_expect(home + 3 <= pairs.mask, 1)) {
    const Vector slots = load(pairs.slots + home);
    const Vector ends =
        _mm256_cmpeq_epi64(_mm256_srli_epi64(slots, kPairValueBits), _mm256_set1_epi64x(key)) |
        _mm256_cmpeq_epi64(slots, _mm256_set1_epi64x(kEmptyPair));
    const u32 found = _mm256_movemask_pd(_mm256_castsi256_pd(ends));
    if (__builtin_expect(found, 1)) {
      const u64 slot = pairs.slots[home + __builtin_ctz(found)];
      return u32(slot) & (kPairValueMask | (-u32(slot == kEmptyPair) & kNoRank));
    }
  }
  return pairs.find(u32(key >> kPairSideBits), key & ((1u << kPairSideBits) - 1)) & kNoRank;
}

#include "cpu/loops/algorithms.h"

constexpr Loops kLoops = make_loops("avx2");

}  // namespace

const Loops* avx2_loops() { return &kLoops; }

}  // namespace gputok

#endif
