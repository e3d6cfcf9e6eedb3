#include "cpu/byte_pair_model.h"

#include "cpu/junctions.h"

namespace gputok {

Merger::Merger(const Loops& loops, PairTable pairs, const u32* pair_filter,
               std::span<const u32> merged, const u32* byte_symbols, u32 unknown_id,
               bool fuse_unknown)
    : loops_(loops),
      pairs_(pairs),
      pair_filter_(pair_filter),
      merged_(nullptr),
      own_symbols_(byte_symbols),
      symbols_(byte_symbols, byte_symbols + 256),
      byte_ranks_(256 * 256),
      fuse_unknown_(fuse_unknown) {
  for (size_t rank = 0; rank < merged.size(); ++rank) {
    if (merged[rank] != rank) merged_ = merged.data();
  }
  for (u32 byte = 0; byte < 256; ++byte) {
    if (symbols_[byte] != kNone) continue;
    symbols_[byte] = unknown_id;
    any_missing_ |= byte < 0xC0 || (byte >= 0xC2 && byte <= 0xF4);  // UTF-8 uses no others
  }
  read_byte_ranks();
}

void Merger::read_byte_ranks() {
  for (u32 pair = 0; pair < byte_ranks_.size(); ++pair) {
    const u32 left = symbols_[pair >> 8], right = symbols_[pair & 255];
    const bool known = left != kNone && right != kNone;
    byte_ranks_[pair] = known ? pairs_.find(left, right) & kNoRank : kNoRank;
  }
}

void Merger::drop_missing(PieceTask& task, Buffer<u8>& kept) const {
  u8 *const first = kept.end(), *out = first;
  bool after_missing = false;
  for (u32 i = 0; i < task.length; ++i) {
    const u8 byte = task.bytes[i];
    const bool missing = own_symbols_[byte] == kNone;
    *out = byte;
    out += symbols_[byte] != kNone && !(missing && after_missing && fuse_unknown_);
    after_missing = missing;
  }
  task.bytes = first;
  task.length = out - first;
  kept.end_at(out);
}

void Merger::merge(std::span<PieceTask> tasks, ModelScratch& scratch) const {
  const MergeTables tables{pairs_, pair_filter_, merged_, symbols_.data(), byte_ranks_.data()};
  if (any_missing_) {
    size_t bytes = 0;
    for (const PieceTask& task : tasks) bytes += task.length;
    scratch.bytes.clear();
    scratch.bytes.room(bytes);  // it must not move while tasks point into it
  }
  for (u32 group = 0; group < kMergeGroups; ++group) {
    scratch.groups[group].clear();
    scratch.origins[group].clear();
  }
  for (PieceTask& origin : tasks) {
    if (origin.count != kNone) continue;
    PieceTask task = origin;
    if (any_missing_) drop_missing(task, scratch.bytes);
    u32 group = 0;
    for (const u32 width : kMergeWidths) group += task.length > width;
    if (task.length == 0) {
      origin.count = 0;
    } else if (group == kMergeGroups) {
      loops_.merge_long(tables, task, scratch.words.resize(long_merge_words(task.length)));
      origin.count = task.count;
    } else {
      scratch.groups[group].push_back(task);
      scratch.origins[group].push_back(&origin);
    }
  }
  for (u32 group = 0; group < kMergeGroups; ++group) {
    const Buffer<PieceTask>& members = scratch.groups[group];
    if (!members.size()) continue;
    loops_.merge_group[group](tables, members.data(), members.size());
    for (size_t i = 0; i < members.size(); ++i) scratch.origins[group][i]->count = members[i].count;
  }
}

BytePairModel::BytePairModel(Merger merger, PieceTable pieces, LongPieceTable long_pieces,
                             const u32* exceptions, const u32* junctions)
    : merger_(std::move(merger)),
      pieces_(pieces),
      long_pieces_(long_pieces),
      exceptions_(exceptions),
      junctions_(junctions),
      any_exception_(
          std::any_of(exceptions, exceptions + kExceptionWords, [](u32 word) { return word; })) {}

u32* BytePairModel::list_cuts(const PieceTask& piece, u32 base, u32* out) const {
  // Words in an alphabet seldom have a cut, and are quick to merge.
  const bool wide = piece.length >= 9 && piece.bytes[piece.length - 3] >= 0xE0;
  const bool is_long = piece.length > (piece.bytes[piece.length - 1] < 0x80 ? 32 : kKeyBytes);
  if (!(wide || is_long) || merger_.lacks_any(piece)) return out;
  u32* const end = Junctions::list_cuts(junctions_, piece.bytes, piece.length, base, out);
  if (!any_exception_) return end;
  if (may_be_exception(piece.bytes, piece.length)) return out;
  // A fragment gets no whole-piece look-up, so it is a piece of its own only if that is the same.
  u32 start = 0;
  for (const u32* cut = out; cut <= end; ++cut) {
    const u32 stop = cut < end ? *cut - base : piece.length;
    if (may_be_exception(piece.bytes + start, stop - start)) return out;
    start = stop;
  }
  return end;
}

void BytePairModel::solve(std::span<PieceTask> tasks, ModelScratch& scratch) const {
  for (PieceTask& task : tasks) {
    task.count = kNone;
    if (!any_exception_ || !may_be_exception(task.bytes, task.length)) continue;
    if (task.length > kShortPieceBytes) {
      const u32 id = long_pieces_.find(task.bytes, task.length);
      if (id != kNone) task.ids[0] = id, task.count = 1;
    } else if (const PieceIds* found = pieces_.find(load_key(task.bytes, task.length))) {
      task.count = found->count;
      for (u32 k = 0; k < found->count; ++k) task.ids[k] = found->ids[k];
    }
  }
  merger_.merge(tasks, scratch);
}

}  // namespace gputok
