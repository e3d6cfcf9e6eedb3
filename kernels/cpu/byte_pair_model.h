// Byte-level BPE over a Vocabulary of gputok/compiler/tables.py.
#pragma once

#include <vector>

#include "cpu/model.h"

namespace gputok {

// Merging alone, with no whole-piece look-up.
class Merger {
 public:
  Merger(const Loops& loops, PairTable pairs, std::span<const u32> merged, const u32* byte_symbols,
         u32 unknown_id, bool fuse_unknown);

  // Reads the ranks of all pairs of bytes from the pair table again.
  void read_byte_ranks();

  // Skips tasks whose count is not kNone.
  void merge(std::span<PieceTask> tasks, ModelScratch& scratch) const;

 private:
  void drop_missing(PieceTask& task, Buffer<u8>& kept) const;

  const Loops& loops_;
  PairTable pairs_;
  const u32* merged_;
  const u32* own_symbols_;  // kNone for a missing byte
  std::vector<u32> symbols_, byte_ranks_;
  bool any_missing_ = false, fuse_unknown_;
};

class BytePairModel : public Model {
 public:
  BytePairModel(Merger merger, PieceTable pieces, LongPieceTable long_pieces)
      : merger_(std::move(merger)), pieces_(pieces), long_pieces_(long_pieces) {}

  void solve(std::span<PieceTask> tasks, ModelScratch& scratch) const override;

 private:
  Merger merger_;
  PieceTable pieces_;
  LongPieceTable long_pieces_;
};

}  // namespace gputok
