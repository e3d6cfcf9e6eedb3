// Pieces to ids: the cache first, then the model, once for each distinct piece that is new.
#pragma once

#include "cpu/front.h"
#include "cpu/model.h"
#include "cpu/piece_cache.h"

namespace gputok {

// Ids of consecutive documents. `ends` has the number of ids up to the end of each.
struct Encoded {
  Buffer<u32> ids;
  Buffer<size_t> ends;

  void clear() { ids.clear(), ends.clear(); }
};

// One thread's encoder. It keeps its memory between calls.
class PieceEncoder {
 public:
  struct Context {
    const Front& front;
    const Model& model;
    CacheGeneration& cache;
    const Options& options;
  };

  // Appends the ids of `count` pieces, as Splitter::split gives them. At a kEndEscape it appends
  // the suffix, notes the end, and appends the next document's prefix.
  void encode(const Context& context, const u8* text, const u32* starts, u32 count, Encoded& out);

 private:
  // What is known about a Hole.
  struct Filling {
    PieceKey key;
    const u8* bytes;
    const PackedIds* cached;
    u32 length;
    u32 task;  // if it is not cached
  };

  void look_up(const CacheGeneration& cache);
  size_t solve(const Context& context);
  void splice(const Context& context, u32 hit_count, size_t filled_count, Encoded& out);

  Buffer<u32> hits_;
  Buffer<Hole> holes_;
  Buffer<Filling> fillings_;
  Buffer<u32> new_fillings_, seen_;
  Buffer<PieceKey> keys_;
  Buffer<PieceTask> tasks_;
  Buffer<u32> solved_;
  ModelScratch model_scratch_;
};

}  // namespace gputok
