#include "cpu/piece_encoder.h"

#include <bit>

namespace gputok {
namespace {

// Copies in blocks, so it reads and writes up to 8 ids too many. Gives the true end.
u32* copy_ids(const u32* from, size_t count, u32* to) {
  size_t i = 0;
  do {
    std::memcpy(to + i, from + i, 32);
  } while ((i += 8) < count);
  return to + count;
}

RecordPlace place_of(const PackedIds& value) { return std::bit_cast<RecordPlace>(value); }

}  // namespace

void PieceEncoder::encode(const Context& context, const u8* text, const u32* starts, u32 count,
                          Encoded& out) {
  const CacheGeneration& cache = context.cache;
  u32 hit_count;
  const u32 holes =
      context.front.loops.probe(cache.slots(), cache.shift(), text, starts, count,
                                hits_.resize(kPackedIds * count), &hit_count, holes_.resize(count));
  holes_.resize(holes);
  fillings_.resize(holes);
  for (u32 i = 0; i < holes; ++i) {
    const u32 piece = holes_[i].piece, length = starts[piece + 1] - starts[piece];
    const u8* bytes = text + starts[piece];
    const PieceKey key =
        length > kShortPieceBytes ? long_key(bytes, length) : load_key(bytes, length);
    __builtin_prefetch(cache.slots() + cache.home(key));
    fillings_[i] = {key, bytes, nullptr, length, 0};
  }
  look_up(cache);
  splice(context, hit_count, solve(context), out);
}

// Each loop only starts the memory accesses that the next one needs, so that they overlap.
void PieceEncoder::look_up(const CacheGeneration& cache) {
  for (Filling& filling : fillings_) {
    filling.cached = cache.find(filling.key);
    if (!filling.cached || filling.cached->count != kInRecord) continue;
    const u32* record = cache.record(place_of(*filling.cached));
    __builtin_prefetch(record);
    __builtin_prefetch(record + 12);
  }
  new_fillings_.clear();
  for (u32 i = 0; i < fillings_.size(); ++i) {
    Filling& filling = fillings_[i];
    if (filling.cached && filling.length > kShortPieceBytes) {
      const RecordPlace place = place_of(*filling.cached);
      if (std::memcmp(cache.record(place) + place.ids, filling.bytes, filling.length)) {
        filling.cached = nullptr;
      }
    }
    if (!filling.cached && !is_escape(filling.bytes[0])) new_fillings_.push_back(i);
  }
}

// Gives a bound on the number of ids that all holes need.
size_t PieceEncoder::solve(const Context& context) {
  keys_.clear();
  tasks_.clear();
  if (new_fillings_.size()) {
    const u32 bits = std::bit_width(2 * new_fillings_.size()), mask = (1u << bits) - 1;
    std::fill_n(seen_.resize(mask + 1), mask + 1, kNone);
    size_t bytes = 0;
    for (const u32 i : new_fillings_) {
      Filling& filling = fillings_[i];
      const auto is_same = [&](u32 task) {
        return keys_[task].low == filling.key.low && keys_[task].high == filling.key.high &&
               !std::memcmp(tasks_[task].bytes, filling.bytes, filling.length);
      };
      u32 at = key_product(filling.key) >> (64 - bits);
      while (seen_[at] != kNone && !is_same(seen_[at])) at = (at + 1) & mask;
      if (seen_[at] == kNone) {
        seen_[at] = tasks_.size();
        keys_.push_back(filling.key);
        tasks_.push_back({filling.bytes, nullptr, filling.length, 0});
        bytes += filling.length;
      }
      filling.task = seen_[at];
    }
    u32* ids = solved_.resize(bytes);
    for (PieceTask& task : tasks_) task.ids = ids, ids += task.length;
    context.model.solve({tasks_.data(), tasks_.size()}, model_scratch_);
    context.cache.insert(keys_.data(), tasks_.data(), tasks_.size());
  }
  const size_t framing = context.options.prefix.size() + context.options.suffix.size();
  size_t bound = 0;
  for (const Filling& filling : fillings_) {
    bound += filling.length + (filling.bytes[0] == kEndEscape ? framing : 0);
  }
  return bound;
}

void PieceEncoder::splice(const Context& context, u32 hit_count, size_t filled_count,
                          Encoded& out) {
  u32* to = out.ids.room(hit_count + filled_count);
  u32 copied = 0;
  for (size_t i = 0; i < holes_.size(); ++i) {
    to = copy_ids(&hits_[copied], holes_[i].ids_before - copied, to);
    copied = holes_[i].ids_before;
    const Filling& filling = fillings_[i];
    if (const PackedIds* value = filling.cached) {
      if (value->count == kInRecord) {
        to = copy_ids(context.cache.record(place_of(*value)), place_of(*value).ids, to);
        continue;
      }
      for (u32 k = 0; k < kPackedIds; ++k) {
        std::memcpy(to + k, reinterpret_cast<const u8*>(value) + 3 * k, 4);
        to[k] &= 0xFFFFFF;
      }
      to += value->count;
    } else if (!is_escape(filling.bytes[0])) {
      to = copy_ids(tasks_[filling.task].ids, tasks_[filling.task].count, to);
    } else if (filling.bytes[0] == kTokenEscape) {
      *to++ = context.front.added_ids[escaped_token(filling.bytes)];
    } else if (filling.bytes[0] == kEndEscape) {
      for (const u32 id : context.options.suffix) *to++ = id;
      out.ends.push_back(to - out.ids.data());
      for (const u32 id : context.options.prefix) *to++ = id;
    }
  }
  out.ids.end_at(copy_ids(&hits_[copied], hit_count - copied, to));
}

}  // namespace gputok
