// BPE over the CharacterPairs of gputok/compiler/tables.py.
#pragma once

#include "pair_table.h"
#include "trie.h"

namespace gputok {

struct alignas(8) RankedMerge {
  u32 rank;  // kNone if the pair does not merge
  u32 id;
};

// A piece that `characters.trie` has is that token. Any other starts as `starting_symbols`, and
// the leftmost pair of lowest rank merges until none can.
struct CharacterPairs {
  Characters characters;
  PairTable symbols;
  PairTable pairs;
  const RankedMerge* merges;
  u32 places;
  bool fuse_unknown;

  GPUTOK_INLINE RankedMerge merge_of(u32 left, u32 right) const {
    const u32 number = pairs.find(left, right);
    return number == kNone ? RankedMerge{kNone, kNone} : merges[number];
  }

  // Writes the symbols to `out[0]` and on, at most one a byte, and gives their number.
  template <typename Symbols>
  GPUTOK_INLINE u32 starting_symbols(const u8* bytes, u32 length, Symbols out) const {
    u32 count = 0;
    // As in tokenizers, an unknown token waits for the next known character, so fallback bytes
    // can overtake it.
    bool waiting = false;
    for (u32 at = 0, width; at < length; at += width) {
      width = characters.width(bytes[at]);
      const u32 place = u32(at > 0) | u32(at + width == length) << 1;
      const u32 symbol = symbols.find(place & places, characters.point(bytes + at));
      if (symbol != kNone) {
        if (waiting) out[count++] = characters.unknown_id;
        out[count++] = symbol;
        waiting = false;
      } else if (characters.can_fall_back(bytes + at, width)) {
        for (u32 i = 0; i < width; ++i) out[count++] = characters.byte_ids[bytes[at + i]];
      } else if (characters.unknown_id != kNone) {
        if (waiting && !fuse_unknown) out[count++] = characters.unknown_id;
        waiting = true;
      }
    }
    if (waiting) out[count++] = characters.unknown_id;
    return count;
  }
};

}  // namespace gputok
