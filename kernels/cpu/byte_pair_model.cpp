#include "cpu/byte_pair_model.h"

namespace gputok {

Merger::Merger(const Loops& loops, PairTable pairs, std::span<const u32> merged,
               const u32* byte_symbols, u32 unknown_id, bool fuse_unknown)
    : loops_(loops),
      pairs_(pairs),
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
  const MergeTables tables{pairs_, merged_, symbols_.data(), byte_ranks_.data()};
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

void BytePairModel::solve(std::span<PieceTask> tasks, ModelScratch& scratch) const {
  constexpr size_t kAhead = 16;
  const auto fetch = [&](const PieceTask& task) {
    __builtin_prefetch(pieces_.slots +
                       (key_hash(load_key(task.bytes, task.length)) & pieces_.mask));
  };
  for (size_t i = 0; i < kAhead && i < tasks.size(); ++i) fetch(tasks[i]);
  for (size_t i = 0; i < tasks.size(); ++i) {
    if (i + kAhead < tasks.size()) fetch(tasks[i + kAhead]);
    PieceTask& task = tasks[i];
    task.count = kNone;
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
