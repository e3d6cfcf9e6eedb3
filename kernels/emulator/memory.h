// Checks and counts every load and store that a kernel makes.
#pragma once

#include <vector>

#include "races.h"

namespace emulator {

constexpr u32 kSectorBits = 5;
constexpr u64 kMaxSharedBytes = 48 * 1024;

inline void check_bounds(const Extent& extent, Access access, u64 offset, u64 bytes) {
  if (offset + bytes > extent.bytes) {
    fail("%s out of bounds: %llu bytes at byte %llu of `%s`, which has %llu", kVerbs[access], bytes,
         offset, extent.name, extent.bytes);
  }
}

// An allocation that is among the launch's arguments.
class Allocation {
 public:
  explicit Allocation(Extent& extent) : extent_(extent), history_(extent, false) {
    extent.read = extent.written = {~0ull, 0};
  }

  template <Access access>
  __attribute__((always_inline)) void touch(u64 address, u64 bytes) {
    const u64 offset = address - extent_.address;
    check_bounds(extent_, access, offset, bytes);
    if (writes(access) && !extent_.writable) fail("writes `%s`, which is const", extent_.name);
    Span& span = writes(access) ? extent_.written : extent_.read;
    span = {std::min(span.low, offset), std::max(span.high, offset + bytes)};
    if (!writes(access)) {
      ++extent_.loads;
      extent_.load_bytes += bytes;
    }
    count_sectors(offset, bytes, writes(access) ? kWritten : kFetched);
    if (extent_.writable) history_.record<access>(offset, bytes);
  }

  void count_atomic(u64 address) {
    const u64 offset = address - extent_.address;
    count_sectors(offset, 1, kFetched);
    if (!atomics_) allocate(atomics_, extent_.bytes / 4 + 1);
    extent_.hottest_atomic = std::max<u64>(extent_.hottest_atomic, ++atomics_[offset / 4]);
  }

 private:
  static constexpr u8 kFetched = 1, kWritten = 2;

  // A sector counts once a launch in each direction, as if the cache kept it that long.
  __attribute__((always_inline)) void count_sectors(u64 offset, u64 bytes, u8 direction) {
    if (!sectors_) allocate(sectors_, (extent_.bytes >> kSectorBits) + 1);
    for (u64 at = offset >> kSectorBits; at <= (offset + bytes - 1) >> kSectorBits; ++at) {
      if (sectors_[at] & direction) continue;
      sectors_[at] |= direction;
      ++extent_.sectors;
    }
  }

  Extent& extent_;
  History history_;
  Zeroed<u8> sectors_;
  Zeroed<u32> atomics_;
};

// A __shared__ variable. It has one address, so the resident blocks take turns to hold it.
class Variable {
 public:
  explicit Variable(const Extent& extent) : extent_(extent) {
    for (u32 slot = 0; slot < kResidentBlocks; ++slot) copies_.push_back({{extent, true}, {}});
  }

  template <Access access>
  __attribute__((always_inline)) void touch(u64 address, u64 bytes) {
    check_bounds(extent_, access, address - extent_.address, bytes);
    if (!holder_) first_touch();
    holder_->history.record<access>(address - extent_.address, bytes);
  }

  // Before `block` runs. A `fresh` block finds garbage.
  void give_to(const Block& block, bool fresh) {
    Copy* next = &copies_[block.slot];
    if (!holder_ || (next == holder_ && !fresh)) return;
    if (next != holder_) holder_->saved.assign(data(), data() + extent_.bytes);
    holder_ = next;
    if (fresh || next->saved.empty()) return poison();
    std::memcpy(data(), next->saved.data(), extent_.bytes);
  }

  static inline u64 bytes_in_use;

 private:
  struct Copy {
    History history;
    std::vector<u8> saved;
  };

  u8* data() const { return reinterpret_cast<u8*>(extent_.address); }
  void poison() { std::memset(data(), 0x81 + random.below(0x7E), extent_.bytes); }

  __attribute__((noinline)) void first_touch() {
    if ((bytes_in_use += extent_.bytes) > kMaxSharedBytes) {
      fail("needs more than the limit of %llu bytes of shared memory", kMaxSharedBytes);
    }
    holder_ = &copies_[current->block->slot];
    poison();
  }

  const Extent& extent_;
  std::vector<Copy> copies_;
  Copy* holder_ = nullptr;
};

// All that the running launch may reach.
class AddressSpace {
 public:
  std::vector<Variable> variables;

  void open() {
    arena_bytes_ = launch.arena.high - launch.arena.low;
    if (arena_bytes_ >> kGranuleBits > granule_count_) {
      granule_count_ = arena_bytes_ >> kGranuleBits;
      allocation_at_ = Zeroed<Allocation*>(granule_count_);
    }
    allocations_.reserve(launch.allocation_count);
    for (u64 index = 0; index < launch.allocation_count; ++index) {
      Extent& extent = launch.allocations[index];
      map(extent, &allocations_.emplace_back(extent));
    }
    Variable::bytes_in_use = 0;
    variables.reserve(launch.variable_count);
    for (u64 index = 0; index < launch.variable_count; ++index) {
      const Extent& extent = launch.variables[index];
      shared_start_ = launch.variables[0].address;
      const u64 last = (extent.address + extent.bytes - 1 - shared_start_) >> kGranuleBits;
      variable_at_.resize(last + 1, &variables.emplace_back(extent));
    }
  }

  void close() {
    for (u64 index = 0; index < launch.allocation_count; ++index) {
      map(launch.allocations[index], nullptr);
    }
    allocations_.clear();
    variables.clear();
    variable_at_.clear();
  }

  Allocation* allocation_at(u64 address) const {
    const u64 offset = address - launch.arena.low;
    return offset < arena_bytes_ ? allocation_at_[offset >> kGranuleBits] : nullptr;
  }

  // For an address that is not on the thread's own stack.
  template <Access access>
  __attribute__((always_inline)) void touch(u64 address, u64 bytes) {
    if (Allocation* allocation = allocation_at(address)) {
      return allocation->touch<access>(address, bytes);
    }
    if (const u64 at = (address - shared_start_) >> kGranuleBits; at < variable_at_.size()) {
      return variable_at_[at]->touch<access>(address, bytes);
    }
    if (!writes(access) && address >= launch.constants.low && address < launch.constants.high) {
      return;
    }
    fail(address - launch.arena.low < arena_bytes_
             ? "%s out of bounds: device memory at 0x%llx that is freed or in none of its arguments"
             : "%s host memory, or far out of bounds, at 0x%llx",
         kVerbs[access], address);
  }

 private:
  // The granule at the very end is mapped too, so that an overrun can name its allocation.
  void map(const Extent& extent, Allocation* allocation) {
    const u64 start = extent.address - launch.arena.low;
    for (u64 at = start >> kGranuleBits; at <= (start + extent.bytes) >> kGranuleBits; ++at) {
      allocation_at_[at] = allocation;
    }
  }

  std::vector<Allocation> allocations_;
  Zeroed<Allocation*> allocation_at_;
  std::vector<Variable*> variable_at_;
  u64 arena_bytes_ = 0, granule_count_ = 0, shared_start_ = 0;
};

inline AddressSpace address_space;

inline bool is_local(u64 address) {
  return address - reinterpret_cast<u64>(current->stack) < kStackBytes;
}

// Called before each access. A GPU needs `alignment`, where x86 forgives.
template <Access access>
__attribute__((always_inline)) inline void check_access(const volatile void* pointer, u64 bytes,
                                                        u64 alignment, const void* place) {
  const u64 address = reinterpret_cast<u64>(pointer);
  if (is_local(address) || bytes == 0) return;
  if (is_atomic(access)) {
    launch.place = place;
    let_others_run();
  }
  launch.place = place;
  spend_patience(1);
  ++launch.accesses;
  if (address & (alignment - 1)) {
    fail("%s %llu bytes at the misaligned address 0x%llx", kVerbs[access], bytes, address);
  }
  address_space.touch<access>(address, bytes);
}

}  // namespace emulator
