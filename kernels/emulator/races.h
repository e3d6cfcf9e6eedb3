// Finds two accesses to one byte, at least one of them a write, that nothing puts in order.
//
// Only barriers and __syncwarp order accesses within a launch. Two accesses that are both atomic
// or volatile are meant to meet, and are no race.
#pragma once

#include "threads.h"

namespace emulator {

enum Access : u32 { kRead, kWrite, kAtomicRead, kAtomicWrite, kAccessKinds };

constexpr bool writes(Access access) { return access == kWrite || access == kAtomicWrite; }
constexpr bool is_atomic(Access access) { return access >= kAtomicRead; }
constexpr bool conflict(Access a, Access b) {
  return (writes(a) || writes(b)) && !(is_atomic(a) && is_atomic(b));
}
constexpr const char* kVerbs[] = {"reads", "writes", "atomically reads", "atomically writes"};

// All the accesses of one kind to one cell that may still be unordered with a later one.
//
//   warp:  [ block : 26 ][ warp in the block : 6 ]
struct Stamp {
  u32 lanes;  // 0 if there were none
  u32 warp;
  u32 time;
};

constexpr u32 kWarpBits = 6;
constexpr u32 kSeveralWarps = (1u << kWarpBits) - 1;
constexpr u32 kSeveralBlocks = ~0u;
constexpr u64 kMaxBlocks = (1u << (32 - kWarpBits)) - 1;

inline bool same_block(u32 warp, u32 other) { return (warp ^ other) >> kWarpBits == 0; }

// The accesses that one launch has made to an allocation, or one block to a shared variable.
class History {
 public:
  History(const Extent& extent, bool shared) : extent_(&extent), shared_(shared) {}

  template <Access access>
  __attribute__((always_inline)) void record(u64 offset, u64 bytes) {
    if ((offset | bytes) & ((1u << cell_bits_) - 1)) split_cells(offset | bytes);
    if (!stamps_[access]) allocate(stamps_[access], cell_count());
    const Thread& self = *current;
    const u64 first = offset >> cell_bits_, end = (offset + bytes) >> cell_bits_;
#pragma GCC unroll 4
    for (u32 kind = 0; kind < kAccessKinds; ++kind) {
      if (!conflict(access, Access(kind)) || !stamps_[kind]) continue;
      for (u64 cell = first; cell < end; ++cell) {
        if (!precedes(stamps_[kind][cell], self)) report(access, Access(kind), cell);
      }
    }
    for (u64 cell = first; cell < end; ++cell) {
      Stamp& stamp = stamps_[access][cell];
      if (access == kWrite || precedes(stamp, self)) {
        stamp = {self.lane_bit, self.warp, now};
      } else if (stamp.warp == self.warp) {
        stamp = {stamp.lanes | self.lane_bit, self.warp, now};
      } else {
        const bool local = same_block(stamp.warp, self.warp);
        stamp = {~0u, local ? self.warp | kSeveralWarps : kSeveralBlocks, now};
      }
    }
  }

 private:
  u64 cell_count() const { return (extent_->bytes >> cell_bits_) + 1; }

  __attribute__((always_inline)) bool precedes(const Stamp& stamp, const Thread& self) const {
    if (!stamp.lanes) return true;
    // In shared memory, another block's stamp is that of the slot's previous owner.
    if (!same_block(stamp.warp, self.warp)) return shared_;
    if (stamp.time < self.block->synced_at) return true;
    if (stamp.warp != self.warp) return false;
    if (stamp.lanes == self.lane_bit || stamp.time < self.warp_synced_at) return true;
    const u32* synced_at = self.block->lane_synced_at[self.index];
    for (u32 lanes = stamp.lanes & ~self.lane_bit; lanes; lanes &= lanes - 1) {
      if (stamp.time >= synced_at[std::countr_zero(lanes)]) return false;
    }
    return true;
  }

  // Cells are as wide as the narrowest access so far, which keeps most histories small.
  __attribute__((noinline)) void split_cells(u64 alignment) {
    const u64 old_count = cell_count();
    const u32 finer = cell_bits_ - std::countr_zero(alignment);
    cell_bits_ -= finer;
    for (Zeroed<Stamp>& stamps : stamps_) {
      if (!stamps) continue;
      allocate(spare_, old_count << finer);
      std::swap(stamps, spare_);
      for (u64 cell = 0; cell < old_count; ++cell) {
        if (spare_[cell].lanes) std::fill_n(&stamps[cell << finer], 1 << finer, spare_[cell]);
      }
    }
  }

  [[noreturn]] __attribute__((noinline, cold)) void report(Access access, Access earlier,
                                                           u64 cell) const {
    const Stamp& stamp = stamps_[earlier][cell];
    const u32 block = stamp.warp >> kWarpBits, warp = stamp.warp & kSeveralWarps;
    const u32 lanes = stamp.warp == current->warp ? stamp.lanes & ~current->lane_bit : stamp.lanes;
    char other[64] = "a thread of another block";
    if (warp != kSeveralWarps) {
      std::snprintf(other, sizeof other, "thread %u of block %u",
                    warp * 32 + std::countr_zero(lanes), block);
    } else if (stamp.warp != kSeveralBlocks) {
      std::snprintf(other, sizeof other, "another thread of block %u", block);
    }
    fail("races in %s memory: it %s byte %llu of `%s`, which %s %s", shared_ ? "shared" : "global",
         kVerbs[access], cell << cell_bits_, extent_->name, other, kVerbs[earlier]);
  }

  const Extent* extent_;
  bool shared_;
  u32 cell_bits_ = 4;
  Zeroed<Stamp> stamps_[kAccessKinds];
  Zeroed<Stamp> spare_;
};

}  // namespace emulator
