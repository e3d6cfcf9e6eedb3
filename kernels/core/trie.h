// A vocabulary's tokens as a double-array trie: a step is one load.
#pragma once

#include "text.h"

namespace gputok {

constexpr u32 kNoToken = 0xFFFFFF;

// A node's child by a byte is the node at `children + byte`, if that has the byte as its label. No
// two nodes share `children`, except that it is 0 for all leaves. An unused slot and the root have
// the label FF, which no piece holds.
struct alignas(8) TrieNode {
  u32 children;
  u32 entry;  // the label, and above it the id of the token that ends here or kNoToken

  GPUTOK_INLINE u32 id() const { return entry >> 8; }
};

struct Trie {
  const TrieNode* nodes;  // the root is first

  // Moves to the child. Gives false if there is none, and `node` is then of no use.
  GPUTOK_INLINE bool step(TrieNode& node, u32 byte) const {
    node = nodes[node.children + byte];
    return (node.entry & 255) == byte;
  }

  // The id of the token with just these bytes, or kNoToken.
  GPUTOK_INLINE u32 find(const u8* bytes, u32 length) const {
    TrieNode node = nodes[0];
    for (u32 at = 0; at < length; ++at) {
      if (!step(node, bytes[at])) return kNoToken;
    }
    return node.id();
  }
};

// A CharacterVocabulary of gputok/compiler/tables.py.
struct Characters {
  Trie trie;
  const u32* byte_ids;
  u32 unknown_id;
  bool bytewise;

  GPUTOK_INLINE u32 width(u32 lead) const { return bytewise ? 1 : character_bytes(lead); }
  GPUTOK_INLINE u32 point(const u8* at) const { return bytewise ? *at : code_point(at); }

  GPUTOK_INLINE bool can_fall_back(const u8* bytes, u32 length) const {
    for (u32 at = 0; at < length; ++at) {
      if (byte_ids[bytes[at]] == kNone) return false;
    }
    return true;
  }
};

}  // namespace gputok
