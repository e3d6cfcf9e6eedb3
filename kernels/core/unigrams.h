// The best path through a piece, over the Unigrams of gputok/compiler/tables.py.
#pragma once

#include "trie.h"

namespace gputok {

// The last token of the best path to a byte. `length` is 0 until some path gets there.
template <typename Score>
struct PathEnd {
  Score score;
  u32 id;  // kNoToken for an unknown character
  u32 length;
};

struct Unigrams {
  Characters characters;
  const double* scores;
  double unknown_score;

  // Calls `take(stop, id, score)` for each token that starts at `start`, shortest first. If the
  // character there is no token, it comes last, as kNoToken.
  template <typename Take>
  GPUTOK_INLINE void each_token(const u8* bytes, u32 start, u32 length, Take take) const {
    const u32 next = start + characters.width(bytes[start]);
    bool known = false;
    TrieNode node = characters.trie.nodes[0];
    for (u32 at = start; at < length && characters.trie.step(node, bytes[at++]);) {
      if (node.id() == kNoToken) continue;
      take(at, node.id(), scores[node.id()]);
      known |= at == next;
    }
    if (!known) take(next, kNoToken, unknown_score);
  }

  // Writes a piece's ids as tokenizers gives them, and gives their number. There is room for one a
  // byte, and `ends[0]` to `ends[length]` are scratch PathEnd<double>.
  template <typename Ends>
  GPUTOK_INLINE u32 solve(const u8* bytes, u32 length, Ends ends, u32* ids) const {
    for (u32 at = 0; at <= length; ++at) ends[at] = PathEnd<double>{0, kNoToken, 0};
    for (u32 start = 0; start < length; start += characters.width(bytes[start])) {
      const double before = ends[start].score;
      each_token(bytes, start, length, [&](u32 stop, u32 id, double score) {
        if (ends[stop].length && !(before + score > ends[stop].score)) return;
        ends[stop] = PathEnd<double>{before + score, id, stop - start};
      });
    }
    return read_path(bytes, length, ends, ids);
  }

  // The ids of the path that ends at `ends[length]`, with each run of unknown text resolved.
  template <typename Ends>
  GPUTOK_INLINE u32 read_path(const u8* bytes, u32 length, Ends ends, u32* ids) const {
    const auto is_unknown = [&](u32 at) {
      return ends[at].id == kNoToken || ends[at].id == characters.unknown_id;
    };
    u32 first = length;  // the ids are written from the back
    for (u32 stop = length, start; stop; stop = start) {
      start = stop - ends[stop].length;
      while (start && is_unknown(stop) && is_unknown(start)) start -= ends[start].length;
      if (ends[stop].id != kNoToken && stop - start == ends[stop].length) {
        ids[--first] = ends[stop].id;
      } else if (characters.can_fall_back(bytes + start, stop - start)) {
        for (u32 at = stop; at > start;) ids[--first] = characters.byte_ids[bytes[--at]];
      } else if (characters.unknown_id != kNone) {
        ids[--first] = characters.unknown_id;
      }
    }
    for (u32 at = first; at < length; ++at) ids[at - first] = ids[at];
    return length - first;
  }
};

}  // namespace gputok
