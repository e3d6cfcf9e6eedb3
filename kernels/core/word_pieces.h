// WordPiece over the WordPieces of gputok/compiler/tables.py.
#pragma once

#include "trie.h"

namespace gputok {

struct WordPieces {
  Characters characters;
  u32 continuing_node;
  u32 most_characters;

  // Writes a piece's ids, and gives their number. There is room for one a byte.
  GPUTOK_INLINE u32 solve(const u8* bytes, u32 length, u32* ids) const {
    if (is_too_long(bytes, length)) return unknown(ids);
    u32 count = 0;
    for (u32 start = 0, from = 0; start < length; from = continuing_node) {
      if (from == kNone) return unknown(ids);
      TrieNode node = characters.trie.nodes[from];
      u32 id = kNoToken;
      for (u32 at = start; at < length && characters.trie.step(node, bytes[at]); ++at) {
        if (node.id() != kNoToken) id = node.id(), start = at + 1;
      }
      if (id == kNoToken) return unknown(ids);
      ids[count++] = id;
    }
    return count;
  }

  GPUTOK_INLINE bool is_too_long(const u8* bytes, u32 length) const {
    if (length <= most_characters) return false;
    u32 count = 0;
    for (u32 at = 0; at < length && count <= most_characters; ++count) {
      at += characters.width(bytes[at]);
    }
    return count > most_characters;
  }

  GPUTOK_INLINE u32 unknown(u32* ids) const {
    ids[0] = characters.unknown_id;
    return characters.unknown_id != kNone;
  }
};

}  // namespace gputok
