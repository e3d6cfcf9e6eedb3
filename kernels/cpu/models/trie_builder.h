// Lays tokens out as the trie of kernels/core/trie.h.
#pragma once

#include <algorithm>
#include <bit>
#include <string_view>
#include <vector>

#include "core/trie.h"

namespace gputok {

class TrieBuilder {
 public:
  // Empty tokens are left out, and the others differ. `stem` gets a node even if it is no token.
  TrieBuilder(const u8* bytes, const u32* offsets, u32 count, std::string_view stem) {
    for (u32 id = 0; id < count; ++id) {
      const std::string_view text(reinterpret_cast<const char*>(bytes) + offsets[id],
                                  offsets[id + 1] - offsets[id]);
      if (!text.empty() && text.find('\xFF') == text.npos) keys_.push_back({text, id});
    }
    keys_.push_back({stem, kNoToken});
    std::sort(keys_.begin(), keys_.end());
    make_room(0);
    occupy(0);
    is_base_[0] = true;
    // Depth first, so that the nodes of one token's tail lie together.
    for (pending_.push_back({0, 0, u32(keys_.size()), 0}); !pending_.empty();) {
      const Subtree subtree = pending_.back();
      pending_.pop_back();
      place(subtree);
    }
    nodes_.resize(end_ + 256);
  }

  const std::vector<TrieNode>& nodes() const { return nodes_; }

 private:
  struct Key {
    std::string_view text;
    u32 id;
    auto operator<=>(const Key&) const = default;
  };
  // The keys from `first` up to `last` pass through `node`, after `depth` bytes.
  struct Subtree {
    u32 node, first, last, depth;
  };
  // Older gaps are given up: they are few, and looking at them again would take quadratic time.
  static constexpr u32 kSearchedSlots = 1024;

  void place(Subtree subtree) {
    auto [node, first, last, depth] = subtree;
    if (keys_[first].text.size() == depth) {
      nodes_[node].entry = keys_[first].id << 8 | (nodes_[node].entry & 255);
    }
    while (first < last && keys_[first].text.size() == depth) ++first;
    if (first == last) return;
    u32 labels[256], starts[257], count = 0;
    for (u32 i = first; i < last; ++i) {
      const u8 label = keys_[i].text[depth];
      if (!count || label != labels[count - 1]) labels[count] = label, starts[count++] = i;
    }
    starts[count] = last;
    const u32 base = find_base(labels, count);
    nodes_[node].children = base;
    is_base_[base] = true;
    for (u32 i = count; i--;) {
      occupy(base + labels[i]);
      nodes_[base + labels[i]].entry = kNoToken << 8 | labels[i];
      pending_.push_back({base + labels[i], starts[i], starts[i + 1], depth + 1});
    }
  }

  u32 find_base(const u32* labels, u32 count) {
    make_room(end_);
    for (u32 word = (end_ - std::min(end_, kSearchedSlots)) / 64;; ++word) {
      for (u64 gaps = ~occupied_[word]; gaps; gaps &= gaps - 1) {
        const u32 slot = 64 * word + std::countr_zero(gaps), base = slot - labels[0];
        if (slot < labels[0] || is_base_[base]) continue;
        const auto is_taken = [&](u32 label) {
          return occupied_[(base + label) / 64] >> (base + label) % 64 & 1;
        };
        if (std::none_of(labels + 1, labels + count, is_taken)) return base;
      }
    }
  }

  void occupy(u32 slot) {
    occupied_[slot / 64] |= 1ull << slot % 64;
    end_ = std::max(end_, slot + 1);
  }

  // Every base lies below `end`, so the search ends within two rows of labels after it.
  void make_room(size_t end) {
    if (end + 1024 <= nodes_.size()) return;
    nodes_.resize(2 * end + 1024, TrieNode{0, kNone});
    is_base_.resize(nodes_.size());
    occupied_.resize(nodes_.size() / 64 + 1);
  }

  std::vector<Key> keys_;
  std::vector<Subtree> pending_;
  std::vector<TrieNode> nodes_;
  std::vector<u64> occupied_;
  std::vector<bool> is_base_;
  u32 end_ = 0;
};

}  // namespace gputok
