// One split stage: the two transducers of Stage in gputok/compiler/tables.py, run in parallel.
//
// A thread guesses the state in which its chunk is entered by running the neighbouring chunk from
// state 0, and a block repairs its threads' wrong guesses. For the guesses at a tile's own edges,
// the first and last thread hold the chunks just outside it. The block also records how the state
// in which the tile is left depends on the state in which it is entered; nearly always it does not.
// From those records `mend_seams` finds the true states and lists the tiles that must run again:
//
//   split (guess both)  mend (backward)  split (guess forward)  mend (forward)  split
#include "sub_batch.cuh"

namespace gputok {

constexpr u32 kSplitTileChunks = kTileThreads - 2;
constexpr u32 kBackward = 0, kForward = 1;
constexpr u32 kMaxStates = 256;
constexpr u32 kSharedSteps = 12288;  // 24 KB leaves room for six blocks on an sm_90 processor
// Each round carries a right state one chunk further. Indentation needs a few. A run of digits
// would need one for every chunk, so after these one thread walks the tile.
constexpr u32 kParallelRounds = 6;
constexpr u32 kVaries = 1u << 31;  // in Seams::exits: the exit depends on the entry; see `maps`

struct Transducer {
  u32 first;  // in StageTables::steps
  u32 width;
  u32 states;
};

struct StageTables {
  const u8* byte_columns;
  CodePointTable point_columns;
  const u16* steps;  // both transducers, padded to whole 16-byte vectors
  u32 step_count;
  Transducer backward;
  Transducer forward;
  bool bytewise;
};

// What each tile did in each direction, at `direction * tiles + tile`.
struct Seams {
  u32* entries;
  u32* exits;
  u8* maps;          // kMaxStates exits a tile, by entry
  u32* redo;         // the tiles that were entered in a wrong state
  u32* redo_counts;  // by direction
  u32 tiles;
};

// A tile's chunks, in the order in which a transducer meets them.
struct TileWalk {
  uint4 inputs[kTileThreads];
  u32 entries[kTileThreads];
  u32 exits[kTileThreads];
};

// One instruction, where a shift and a mask stay two.
GPUTOK_INLINE u32 byte_of(u32 word, u32 index) { return __byte_perm(word, 0, 0x4440 + index); }

// Four bits to the lowest bits of four bytes, and back.
GPUTOK_INLINE u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }
GPUTOK_INLINE u32 gather_bits(u32 bytes) { return (bytes & 0x01010101u) * 0x01020408u >> 24; }

GPUTOK_INLINE u32 gather_mask(uint4 bytes, u32 bit) {
  return gather_bits(bytes.x >> bit) | gather_bits(bytes.y >> bit) << 4 |
         gather_bits(bytes.z >> bit) << 8 | gather_bits(bytes.w >> bit) << 12;
}

// The columns of those of a word's bytes that start a character beyond ASCII.
GPUTOK_INLINE u32 classify_leads(u32 word, u32 next_word, CodePointTable point_columns) {
  u32 columns = 0;
  for (u32 leads = word & word << 1 & 0x80808080u; leads;) {
    const u32 shift = take_bit(leads) - 7;
    const u32 bytes = __funnelshift_r(word, next_word, shift), lead = bytes & 255;
    if (lead >= kCutEscape) continue;
    // Decode as if the character had four bytes, then shift away those that it lacks.
    const u32 length = character_bytes(lead);
    const u32 point = (lead & 0x7Fu >> length) << 18 | (bytes >> 8 & 63) << 12 |
                      (bytes >> 16 & 63) << 6 | (bytes >> 24 & 63);
    columns |= u32(point_columns[point >> 6 * (4 - length)]) << shift;
  }
  return columns;
}

GPUTOK_INLINE uint4 classify(Text text, u32 chunk, u32 boundaries, const u8* byte_columns,
                             const StageTables& stage) {
  const uint4 own = text.chunk(chunk);
  const bool has_leads = !stage.bytewise && ((own.x | own.y | own.z | own.w) & 0x80808080u);
  const u32 words[] = {own.x, own.y, own.z, own.w, has_leads ? text.word_after(chunk) : 0};
  u32 columns[4];
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    columns[i] = spread_bits(boundaries >> 4 * i);
#pragma unroll
    for (u32 byte = 0; byte < 4; ++byte) {
      columns[i] += u32(byte_columns[byte_of(words[i], byte)]) << 8 * byte;
    }
  }
  if (has_leads) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      columns[i] |= classify_leads(words[i], words[i + 1], stage.point_columns);
    }
  }
  return make_uint4(columns[0], columns[1], columns[2], columns[3]);
}

template <u32 kDirection>
struct Runner {
  const u8* steps;
  u32 row_bytes;

  // Takes a chunk's 16 steps and gives the state after them.
  GPUTOK_INLINE u32 run(u32 state, uint4 input, uint4& output) const {
    const u32 in[] = {input.x, input.y, input.z, input.w};
    u32 out[] = {0, 0, 0, 0};
#pragma unroll
    for (u32 i = 0; i < kChunkBytes; ++i) {
      const u32 at = kDirection == kForward ? i : kChunkBytes - 1 - i;
      const u8* column = steps + 2 * byte_of(in[at / 4], at % 4);
      const u32 step = *reinterpret_cast<const u16*>(column + state * row_bytes);
      state = step >> 8;
      out[at / 4] |= (step & 255) << 8 * (at % 4);
    }
    output = make_uint4(out[0], out[1], out[2], out[3]);
    return state;
  }

  GPUTOK_INLINE u32 skim(u32 state, uint4 input) const {
    uint4 unused;
    return run(state, input, unused);
  }

  GPUTOK_INLINE void walk_alone(TileWalk& walk) const {
    for (u32 at = 1; at < kTileThreads; ++at) {
      const u32 entry = walk.exits[at - 1];
      if (entry != walk.entries[at]) walk.exits[at] = skim(entry, walk.inputs[at]);
    }
  }

  // The state in which a settled tile would be left if it were entered in `state`.
  GPUTOK_INLINE u32 exit_from(u32 state, const TileWalk& walk) const {
    for (u32 at = 1; at <= kSplitTileChunks; ++at) {
      if (state == walk.exits[at - 1]) return walk.exits[kSplitTileChunks];
      state = skim(state, walk.inputs[at]);
    }
    return state;
  }
};

// Runs one transducer over a tile, and gives this thread's output. The whole block calls this.
template <u32 kDirection>
GPUTOK_INLINE uint4 transduce(const u16* steps, Transducer transducer, uint4 input, u32 tile,
                              bool entry_is_known, const Seams& seams, TileWalk& walk) {
  const Runner<kDirection> runner{reinterpret_cast<const u8*>(steps) + 2 * transducer.first,
                                  2 * transducer.width};
  const u32 place = kDirection == kForward ? threadIdx.x : kTileThreads - 1 - threadIdx.x;
  const u32 seam = kDirection * seams.tiles + tile;
  walk.inputs[place] = input;
  walk.exits[place] = place == 0 && entry_is_known ? seams.entries[seam] : runner.skim(0, input);
  __syncthreads();

  uint4 output = make_uint4(0, 0, 0, 0);
  u32 entry = kNone;
  for (u32 round = 0;; ++round) {
    const u32 offered = place ? walk.exits[place - 1] : kNone;
    if (!__syncthreads_or(offered != entry)) break;
    if (round == kParallelRounds) {
      if (place == 0) runner.walk_alone(walk);
    } else if (offered != entry) {
      walk.entries[place] = entry = offered;
      walk.exits[place] = runner.run(entry, input, output);
    }
    __syncthreads();
  }

  const u32 used_entry = walk.exits[0], exit = walk.exits[kSplitTileChunks];
  const bool is_state = threadIdx.x < transducer.states;
  const u32 other_exit = is_state ? runner.exit_from(threadIdx.x, walk) : exit;
  const bool varies = __syncthreads_or(other_exit != exit);
  if (varies && is_state) seams.maps[seam * kMaxStates + threadIdx.x] = u8(other_exit);
  if (place == 0) {
    seams.entries[seam] = used_entry;
    seams.exits[seam] = exit | (varies ? kVaries : 0);
  }
  return output;
}

// `mended` is how many directions have their true entries. With none, every tile runs.
template <bool kStepsAreShared>
GPUTOK_INLINE void split_tiles(Text text, const StageTables& stage, const Seams& seams, u32 mended,
                               const u32* marks, u32* next_marks) {
  __shared__ uint4 step_vectors[kStepsAreShared ? kSharedSteps / 8 : 1];
  __shared__ u8 byte_columns[256];
  __shared__ TileWalk walk;
  if (!mended && thread_index() < 2) seams.redo_counts[threadIdx.x] = 0;
  const u32 count = mended ? seams.redo_counts[mended - 1] : seams.tiles;
  if (blockIdx.x >= count) return;

  byte_columns[threadIdx.x] = stage.byte_columns[threadIdx.x];
  for (u32 at = threadIdx.x; kStepsAreShared && at < stage.step_count / 8; at += kTileThreads) {
    step_vectors[at] = reinterpret_cast<const uint4*>(stage.steps)[at];
  }
  __syncthreads();
  const u16* steps = kStepsAreShared ? reinterpret_cast<const u16*>(step_vectors) : stage.steps;

  for (u32 item = blockIdx.x; item < count; item += gridDim.x) {
    const u32 tile = mended ? seams.redo[item] : item;
    const u32 chunk = tile * kSplitTileChunks + threadIdx.x - 1;  // wraps before the first tile
    const bool exists = chunk < text.chunks();
    const u32 own = exists ? marks[chunk] : 0;
    const u32 edge = spread_bits(15);  // outside the text there are only boundaries
    const uint4 columns = exists ? classify(text, chunk, own, byte_columns, stage)
                                 : make_uint4(edge, edge, edge, edge);
    const uint4 symbols =
        transduce<kBackward>(steps, stage.backward, columns, tile, mended > kBackward, seams, walk);
    const uint4 said =
        transduce<kForward>(steps, stage.forward, symbols, tile, mended > kForward, seams, walk);
    if (exists && threadIdx.x - 1 < kSplitTileChunks) {
      next_marks[chunk] = own | gather_mask(said, 0) | gather_mask(said, 1) << kHigh;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kTileThreads, 6)
    split_small_stage(Text text, StageTables stage, Seams seams, u32 mended, const u32* marks,
                      u32* next_marks) {
  split_tiles<true>(text, stage, seams, mended, marks, next_marks);
}

// For a stage with more than kSharedSteps steps, which stay in device memory.
extern "C" __global__ void __launch_bounds__(kTileThreads, 6)
    split_large_stage(Text text, StageTables stage, Seams seams, u32 mended, const u32* marks,
                      u32* next_marks) {
  split_tiles<false>(text, stage, seams, mended, marks, next_marks);
}

// A tile whose exit does not vary is left in the right state, and so is the first tile. Its
// thread carries that state on to the next such tile, so each tile is visited once.
extern "C" __global__ void __launch_bounds__(kTileThreads) mend_seams(Seams seams, u32 direction) {
  u32 place = thread_index();
  if (place >= seams.tiles) return;
  const auto tile_at = [&](u32 at) { return direction == kForward ? at : seams.tiles - 1 - at; };
  const u32 exit = seams.exits[direction * seams.tiles + tile_at(place)];
  if (place && (exit & kVaries)) return;
  for (u32 state = exit & ~kVaries; ++place < seams.tiles;) {
    const u32 tile = tile_at(place), seam = direction * seams.tiles + tile;
    if (seams.entries[seam] != state) {
      seams.entries[seam] = state;
      seams.redo[atomicAdd(seams.redo_counts + direction, 1u)] = tile;
    }
    if (!(seams.exits[seam] & kVaries)) break;
    state = seams.maps[seam * kMaxStates + state];
  }
}

}  // namespace gputok
