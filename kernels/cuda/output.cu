// Counts the ids, and then writes them with each document's prefix and suffix.
#include "../core/piece_table.h"
#include "pieces.cuh"

namespace gputok {

// Ids are counted by tile and by group of tiles. A block adds up those before its own, which is
// about a load for each thread and saves a launch for the scan.
constexpr u32 kGroupTiles = 128;
constexpr u32 kIdsForOneLane = 8;  // the whole warp copies a piece that has more

// The pieces that the host solved, in the order of the text.
struct HostPieces {
  const u32* starts;
  const u32* offsets;  // into `ids`; one more than `count`
  const u32* ids;
  u32 count;

  GPUTOK_INLINE u32 number_before(u32 at) const {
    return at ? count_up_to(starts, count, at - 1) : 0;
  }
};

// A piece's ids. Those after the first are read from `all`.
struct IdRun {
  u32 count;
  u32 first;
  const u32* all;
};

struct SolvedPieces {
  const u32* entries;
  const u32* piece_counts;
  const PieceSlot* slots;
  const u32* answers;
  const u32* added_ids;

  // A piece for the host counts as none.
  GPUTOK_INLINE u32 count(u32 entry) const {
    const u32 kind = entry_kind(entry);
    if (kind == kMissed) return answers[entry_value(entry)] >> kIdBits;
    return kind == kFewIds ? entry_value(entry) >> kSlotBits : kind == kOneId || kind == kAdded;
  }

  GPUTOK_INLINE IdRun ids(u32 entry, const HostPieces& host) const {
    const u32 kind = entry_kind(entry), value = entry_value(entry);
    if (kind == kOneId) return {1, value, nullptr};
    if (kind == kMissed) {
      const u32 head = answers[value];
      return {head >> kIdBits, head & kIdMask, answers + value};
    }
    if (kind == kFewIds) {
      const u32* all = slots[value % (1u << kSlotBits)].value.ids;
      return {value >> kSlotBits, all[0], all};
    }
    if (kind == kAdded) return {1, added_ids[value], nullptr};
    if (kind == kDropped) return {0, 0, nullptr};
    const u32 number = host.number_before(value), offset = host.offsets[number];
    const u32 count = host.offsets[number + 1] - offset;
    return {count, count ? host.ids[offset] : 0, host.ids + offset};
  }
};

// What goes around each document. One that was cut has its prefix or suffix in another sub-batch.
struct Frame {
  const u32* ids;  // the prefix, then the suffix
  u32 prefix;
  u32 suffix;
  bool opens;   // the first document starts here
  bool closes;  // the last document ends here

  // How many of these ids come before the text of a document.
  GPUTOK_INLINE u32 ids_before(u32 document) const {
    return document * (prefix + suffix) + (opens ? prefix : 0);
  }

  // Closes the document before this one and opens this one, where `text_ids` ids of text have
  // gone before. Gives the offset between the two.
  GPUTOK_INLINE u32 write_edge(u32 document, u32 documents, u32 text_ids, u32* out) const {
    if (document == 0 && !opens) return 0;
    const u32 edge = text_ids + ids_before(document) - prefix;
    if (document == documents && !closes) return edge - suffix;
    for (u32 i = 0; document > 0 && i < suffix; ++i) out[edge - suffix + i] = ids[prefix + i];
    for (u32 i = 0; document < documents && i < prefix; ++i) out[edge + i] = ids[i];
    return edge;
  }
};

// `group_ids` must be zero.
extern "C" __global__ void __launch_bounds__(kTileThreads)
    count_ids(SolvedPieces pieces, u32* tile_ids, u32* group_ids) {
  const u32 count = pieces.piece_counts[blockIdx.x];
  u32 ids = 0;
#pragma unroll 4
  for (u32 piece = threadIdx.x; piece < count; piece += kTileThreads) {
    ids += pieces.count(pieces.entries[blockIdx.x * kTileBytes + piece]);
  }
  const u32 total = sum_over_tile(ids).total;
  if (threadIdx.x != 0) return;
  tile_ids[blockIdx.x] = total;
  atomicAdd(group_ids + blockIdx.x / kGroupTiles, total);
}

// The whole block calls this.
GPUTOK_INLINE u32 ids_before_tile(const u32* tile_ids, const u32* group_ids,
                                  const HostPieces& host) {
  const u32 group = blockIdx.x / kGroupTiles;
  u32 ids = threadIdx.x < blockIdx.x % kGroupTiles ? tile_ids[blockIdx.x - 1 - threadIdx.x] : 0;
  for (u32 other = threadIdx.x; other < group; other += kTileThreads) ids += group_ids[other];
  if (threadIdx.x == 0 && host.count) {
    ids += host.offsets[host.number_before(blockIdx.x * kTileBytes)];
  }
  return sum_over_tile(ids).total;
}

// The whole warp calls this.
GPUTOK_INLINE void write_run(IdRun run, u32 place, u32* __restrict__ out) {
  if (run.count) out[place] = run.first;
  const bool is_long = run.count > kIdsForOneLane;
#pragma unroll 1
  for (u32 i = 1; !is_long && i < run.count; ++i) out[place + i] = run.all[i];
  for (u32 lanes = __ballot_sync(kAllLanes, is_long); lanes;) {
    const u32 lane = take_bit(lanes);
    const u32 count = __shfl_sync(kAllLanes, run.count, lane);
    u32* target = out + __shfl_sync(kAllLanes, place, lane);
    const u64 source = __shfl_sync(kAllLanes, reinterpret_cast<u64>(run.all), lane);
    for (u32 i = 1 + threadIdx.x % kWarp; i < count; i += kWarp) {
      target[i] = reinterpret_cast<const u32*>(source)[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kTileThreads, 4)
    write_ids(SolvedPieces pieces, HostPieces host, DocumentStarts documents,
              const u32* document_pieces, Frame frame, const u32* tile_ids, const u32* group_ids,
              u32* __restrict__ out, u32* __restrict__ offsets) {
  __shared__ u32 text_ids[kTileBytes];  // before each piece, leaving out prefixes and suffixes
  const u32 count = pieces.piece_counts[blockIdx.x];
  if (count == 0) return;
  const u32 first = documents.tile_firsts[blockIdx.x], last = documents.tile_firsts[blockIdx.x + 1];
  u32 written = ids_before_tile(tile_ids, group_ids, host);

  for (u32 done = 0; done < count; done += kTileThreads) {
    const u32 piece = done + threadIdx.x;
    const IdRun run = piece < count
                          ? pieces.ids(pieces.entries[blockIdx.x * kTileBytes + piece], host)
                          : IdRun{0, 0, nullptr};
    const TileSum sum = sum_over_tile(run.count);
    u32 place = text_ids[piece] = written + sum.before;
    written += sum.total;
    if (run.count && frame.prefix + frame.suffix) {
      place +=
          frame.ids_before(first + count_up_to(document_pieces + first, last - first, piece) - 1);
    }
    write_run(run, place, out);
  }
  __syncthreads();
  for (u32 i = first + threadIdx.x; i < last; i += kTileThreads) {
    offsets[i] = frame.write_edge(i, documents.count, text_ids[document_pieces[i]], out);
  }
}

}  // namespace gputok
