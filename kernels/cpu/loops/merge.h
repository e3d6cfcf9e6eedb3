// Byte pair merging. A symbol stays at the position of its first byte.

GPUTOK_INLINE u32 merged_symbol(const MergeTables& tables, u32 rank) {
  return tables.merged ? tables.merged[rank] : rank;
}

// A pair that may have a rank, and the entry of a piece's `order` that the rank goes in.
struct Question {
  u64 key;
  u32* entry;
};

// One piece of at most Width bytes, in the middle of merging.
template <u32 Width>
struct alignas(32) Merging {
  // Neighbours off either end are a symbol that merges with nothing, so no step tests for an end.
  static constexpr u32 kEdge = (1u << kPairSideBits) - 1;

  u32 order[Width + 8];    // `rank << 6 | position` of the pair that starts there; then a spare
  u32 symbols[Width + 2];  // from index 1
  u8 next[Width + 1], previous[Width + 1];  // `previous` is an index into `symbols`

  GPUTOK_INLINE void start(const MergeTables& tables, const PieceTask& task) {
    const u8* bytes = task.bytes;
    for (u32 i = 0; i < Width; ++i) order[i] = ~0u, next[i] = i + 1, previous[i] = i;
    for (u32 i = 0; i < task.length; ++i) {
      symbols[i + 1] = tables.byte_symbols[bytes[i]];
      order[i] = tables.byte_ranks[bytes[i] << 8 | bytes[i + 1]] << 6 | i;
    }
    order[task.length - 1] = ~0u;
    symbols[0] = symbols[task.length + 1] = kEdge;
  }

  GPUTOK_INLINE Question* ask(const MergeTables& tables, u32 left, u32 right, u32 at,
                              Question* out) {
    const u64 key = pair_key(left, right);
    const u32 bit = filter_bit(tables.pairs, key);
    order[at] = kNoRank << 6 | at;
    *out = {key, order + at};
    return out + (tables.pair_filter[bit >> 5] >> (bit & 31) & 1);
  }

  GPUTOK_INLINE Question* merge(const MergeTables& tables, u32 best, Question* out) {
    const u32 at = best & 63, symbol = merged_symbol(tables, best >> 6);
    const u32 gone = next[at], after = next[gone], before = previous[at];
    symbols[at + 1] = symbol;
    order[gone] = ~0u;
    next[at] = after;
    previous[after] = at + 1;
    out = ask(tables, symbols[before], symbol, before ? before - 1 : Width, out);
    return ask(tables, symbol, symbols[after + 1], at, out);
  }

  GPUTOK_INLINE void finish(PieceTask& task) const {
    u32 count = 0;
    for (u32 at = 0; at < task.length; at = next[at]) task.ids[count++] = symbols[at + 1];
    task.count = count;
  }
};

// Each merge waits for two look-ups in a table of megabytes. So many pieces advance in rounds of
// one merge each, and their waits overlap.
template <u32 Width>
void merge_group(const MergeTables& shared, PieceTask* tasks, size_t count) {
  constexpr u32 kTogether = 1024 / Width;  // their states fit the L1 cache
  const MergeTables tables = shared;
  Merging<Width> pieces[kTogether];
  u32 active[kTogether], best[kTogether];
  Question questions[2 * kTogether + 1];
  for (size_t first = 0; first < count; first += kTogether) {
    const u32 size = count - first < kTogether ? count - first : kTogether;
    for (u32 i = 0; i < size; ++i) pieces[i].start(tables, tasks[first + i]), active[i] = i;
    for (u32 left = size; left;) {
      u32 kept = 0;
      for (u32 i = 0; i < left; ++i) {
        const u32 piece = active[i], order = least<Width>(pieces[piece].order);
        active[kept] = piece, best[kept] = order;
        kept += order < kNoRank << 6;
      }
      left = kept;
      Question* end = questions;
      for (u32 i = 0; i < left; ++i) end = pieces[active[i]].merge(tables, best[i], end);
      const auto home = [&](const Question* asked) {
        return pair_hash(asked->key) & tables.pairs.mask;
      };
      for (Question* asked = questions; asked < end; ++asked) {
        __builtin_prefetch(tables.pairs.slots + home(asked));
      }
      for (Question* asked = questions; asked < end; ++asked) {
        *asked->entry &= find_rank(tables.pairs, asked->key, home(asked)) << 6 | 63;
      }
    }
    for (u32 i = 0; i < size; ++i) pieces[i].finish(tasks[first + i]);
  }
}

// The leftmost pair of lowest rank in O(log n): each node holds the least of its 16 children.
class RankTree {
 public:
  RankTree(u32* memory, size_t leaves) {
    for (size_t size = leaves;; size = (size + 15) / 16) {
      levels_[depth_++] = memory;
      for (size_t i = size; i % 16; ++i) memory[i] = kNoRank;
      memory += (size + 15) / 16 * 16;
      if (size <= 16) break;
    }
  }

  u32* leaves() const { return levels_[0]; }

  // Brings the tree up to date with the leaves from `first` to `last`, both included.
  GPUTOK_INLINE void update(size_t first, size_t last) {
    for (u32 level = 1; level < depth_; ++level) {
      first /= 16, last /= 16;
      for (size_t i = first; i <= last; ++i) {
        levels_[level][i] = least<16>(levels_[level - 1] + 16 * i);
      }
    }
  }

  GPUTOK_INLINE u32 lowest() const { return least<16>(levels_[depth_ - 1]); }

  GPUTOK_INLINE size_t leftmost(u32 rank) const {
    size_t at = 0;
    for (u32 level = depth_; level--;) at = 16 * at + first_equal(levels_[level] + 16 * at, rank);
    return at;
  }

 private:
  u32* levels_[8];
  u32 depth_ = 0;
};

void merge_long(const MergeTables& tables, PieceTask& task, u32* scratch) {
  const size_t length = task.length;
  u32 *symbols = task.ids, *next = scratch, *previous = scratch + length;
  RankTree tree(scratch + 2 * length, length);
  u32* ranks = tree.leaves();
  for (size_t i = 0; i < length; ++i) {
    symbols[i] = tables.byte_symbols[task.bytes[i]];
    ranks[i] = tables.byte_ranks[task.bytes[i] << 8 | task.bytes[i + 1]];
    next[i] = i + 1, previous[i] = i - 1;
  }
  ranks[length - 1] = kNoRank;
  tree.update(0, length - 1);
  const auto rank_of = [&](u32 left, u32 right) {
    const u64 key = pair_key(left, right);
    return find_rank(tables.pairs, key, pair_hash(key) & tables.pairs.mask);
  };
  for (u32 rank; (rank = tree.lowest()) != kNoRank;) {
    const u32 at = tree.leftmost(rank), gone = next[at], after = next[gone];
    const u32 before = at ? previous[at] : 0;
    symbols[at] = merged_symbol(tables, rank);
    next[at] = after;
    ranks[gone] = ranks[at] = kNoRank;
    if (at) ranks[before] = rank_of(symbols[before], symbols[at]);
    if (after < length) previous[after] = at, ranks[at] = rank_of(symbols[at], symbols[after]);
    if (gone - before < 64) {
      tree.update(before, gone);
    } else {
      tree.update(before, before), tree.update(at, at), tree.update(gone, gone);
    }
  }
  task.count = 0;
  for (size_t at = 0; at < length; at = next[at]) symbols[task.count++] = symbols[at];
}
