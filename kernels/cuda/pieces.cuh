// What look-up says about each piece, and how a model's kernel answers the pieces that missed.
#pragma once

#include "sub_batch.cuh"

namespace gputok {

// A thread solves a piece up to the first length, a warp up to the second, and the host the rest.
// Shared memory sets both: 8 bytes a symbol, with room for half of a processor's threads.
constexpr u32 kThreadPieceBytes = 24;
constexpr u32 kWarpPieceBytes = 1024;

// A piece's *entry* is a kind in the top three bits and a value below them.
enum PieceKind : u32 {
  kOneId,    // the id
  kFewIds,   // the slot in the piece table, and above kSlotBits the number of ids
  kMissed,   // where the copy of the piece that gets solved starts
  kForHost,  // where the piece starts
  kAdded,    // the added token's number
  kDropped,
};
constexpr u32 kKindShift = 29;
constexpr u32 kSlotBits = 24;

GPUTOK_INLINE u32 make_entry(PieceKind kind, u32 value) { return kind << kKindShift | value; }
GPUTOK_INLINE u32 entry_kind(u32 entry) { return entry >> kKindShift; }
GPUTOK_INLINE u32 entry_value(u32 entry) { return entry & ((1u << kKindShift) - 1); }

// `answers` has a word for each byte of text, and a piece never has more ids than bytes. So a
// distinct miss owns the words under its bytes. Look-up leaves its length in the first. The model
// replaces that with its ids, and puts their number above the kIdBits of the first word.
constexpr u32 kIdBits = 21;
constexpr u32 kIdMask = (1u << kIdBits) - 1;

// The starts of the distinct misses: those for a thread from the front, those for a warp from the
// back.
struct Misses {
  u32* starts;
  u32* counts;  // for threads, for warps, for the host
  u32 capacity;

  GPUTOK_INLINE u32& for_thread(u32 index) const { return starts[index]; }
  GPUTOK_INLINE u32& for_warp(u32 index) const { return starts[capacity - 1 - index]; }
};
constexpr u32 kThreadMisses = 0, kWarpMisses = 1, kHostMisses = 2;

}  // namespace gputok
