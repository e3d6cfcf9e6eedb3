// Where a piece can be cut because no token holds the characters on both sides.
#pragma once

#include "core/trie.h"
#include "cpu/loops/loops.h"

namespace gputok {

// `joins` of a CharacterVocabulary: gputok/compiler/cuts.py sets the bits. One that is set by
// chance only costs a cut.
struct Joins {
  const u32* bits;  // null if a piece must stay whole

  // As Model::list_cuts.
  u32* list_cuts(const PieceTask& piece, u32 base, u32* out) const {
    // Words in an alphabet seldom have a cut. Ideographs have many, and their fragments repeat.
    const bool wide = piece.length >= 9 && piece.bytes[piece.length - 3] >= 0xE3;
    if (!bits || !(wide || piece.length > 32)) return out;
    u64 before = code_point(piece.bytes);
    for (u32 at = character_bytes(piece.bytes[0]); at < piece.length;) {
      const u32 point = code_point(piece.bytes + at);
      const u32 bit = (before << 21 | point) * 0x9E3779B97F4A7C15ull >> 44;
      *out = base + at;
      out += ~bits[bit >> 5] >> (bit & 31) & 1;
      before = point;
      at += character_bytes(piece.bytes[at]);
    }
    return out;
  }
};

}  // namespace gputok
