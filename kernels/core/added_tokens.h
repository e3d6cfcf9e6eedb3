// Matching one added token. See AddedTokens in gputok/compiler/tables.py.
#pragma once

#include "pair_table.h"
#include "text.h"

namespace gputok {

constexpr u8 kSingleWord = 1, kLstrip = 2, kRstrip = 4;  // flags
constexpr u8 kWord = 1, kSpace = 2;                      // traits
constexpr u8 kAbsent = 0, kHides = 1, kEmits = 2;        // modes

struct AddedMatch {
  u32 token;  // kNone if there is no match
  u32 length;
};

struct AddedPass {
  const u32* openings;
  PairTable edges;
  const u32* terminals;

  // The longest token that is not absent and starts at `at`, within `room` bytes.
  GPUTOK_INLINE AddedMatch longest_match(const u8* at, u64 room, const u8* modes) const {
    AddedMatch best{kNone, 0};
    u32 node = 0;
    for (u32 length = 1; length <= room; ++length) {
      node = edges.find(node, at[length - 1]);
      if (node == kNone) break;
      const u32 token = terminals[node];
      if (token != kNone && modes[token] != kAbsent) best = {token, length};
    }
    return best;
  }
};

}  // namespace gputok
