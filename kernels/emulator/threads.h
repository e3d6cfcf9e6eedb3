// CUDA threads as fibers: their turns, barriers and warp operations.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "engine.h"
#include "launch.h"

namespace emulator {

constexpr u32 kMaxThreads = 1024;
constexpr u32 kResidentBlocks = 3;  // few, so that a block that waits for another gets stuck

// A block gives way to another once in so many turns. That swaps shared memory, which is slow.
constexpr u32 kTurnsAtWait = 512, kTurnsAtAtomic = 32;

enum class State : u8 { kReady, kAtBarrier, kAtWarpOperation, kFinished };

struct Block;

struct Thread {
  void* stack_pointer;
  char* stack;
  Block* block;
  u32 index;
  u32 warp;            // as a Stamp names it
  u32 lane_bit;        // 1 << lane
  u32 warp_synced_at;  // the time of its latest __syncwarp with the whole warp
  State state;
  WarpOperation operation;
  u32 mask, source;
  i64 value;  // what it gives to a warp operation, then what it gets
  const void* place;
};

struct Block {
  u32 index, slot;
  u32 synced_at;  // the time of its latest barrier
  u32 unfinished;
  u32 arrived, barrier_line, votes, barrier_result;
  u32 ready_count;
  u16 ready[kMaxThreads];
  u32 waiting_lanes[kMaxThreads / 32];
  Thread threads[kMaxThreads];
  // When a thread last synced with each lane under a partial mask. An entry from an earlier
  // block of this launch is older than any access that it is compared with.
  u32 lane_synced_at[kMaxThreads][32];
};

inline Thread* current;
inline u32 now;  // ticks whenever threads synchronise
inline i64 patience_left;

// Gives the turn to a ready thread of this block, which may be the caller, or to the scheduler.
inline void pass_turn(u32 turns_per_block) {
  Thread* self = current;
  Block& block = *self->block;
  const u64 dice = random.next();
  if (block.ready_count == 0 || (dice & (turns_per_block - 1)) == 0) {
    return switch_fiber(&self->stack_pointer, scheduler_stack);
  }
  u16& pick = block.ready[(dice >> 32) * block.ready_count >> 32];
  current = &block.threads[pick];
  pick = block.ready[--block.ready_count];
  if (current != self) switch_fiber(&self->stack_pointer, current->stack_pointer);
}

inline void make_ready(Thread& thread) {
  thread.state = State::kReady;
  thread.block->ready[thread.block->ready_count++] = u16(thread.index);
}

inline void spend_patience(i64 amount) {
  if ((patience_left -= amount) < 0) {
    fail("does not finish: it loops for ever, or waits for another block");
  }
}

// A turn takes about as long as this many accesses.
constexpr i64 kTurnCost = 16;

inline void let_others_run() {
  spend_patience(kTurnCost);
  make_ready(*current);
  pass_turn(kTurnsAtAtomic);
}

inline void wait_in(State state, const void* place) {
  launch.place = current->place = place;
  current->state = state;
  spend_patience(kTurnCost);
}

inline u32 wait_at_barrier(bool vote, u32 line, const void* place) {
  Block& block = *current->block;
  wait_in(State::kAtBarrier, place);
  if (block.arrived && block.barrier_line != line) {
    fail("is at the barrier on line %u, while others are at the barrier on line %u", line,
         block.barrier_line);
  }
  block.barrier_line = line;
  block.votes += vote;
  if (++block.arrived == launch.threads) {
    block.synced_at = ++now;
    block.barrier_result = std::exchange(block.votes, 0);
    block.arrived = 0;
    for (u32 index = 0; index < launch.threads; ++index) make_ready(block.threads[index]);
  }
  pass_turn(kTurnsAtWait);
  return block.barrier_result;
}

template <class Visit>
inline void for_each_lane(u32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(u32(std::countr_zero(mask)));
}

// Orders what the lanes did, and what they had synced with, before what they do next.
inline void sync_lanes(Thread* lanes, u32 mask, bool whole_warp) {
  ++now;
  if (whole_warp) return for_each_lane(mask, [&](u32 lane) { lanes[lane].warp_synced_at = now; });
  auto* synced_at = lanes->block->lane_synced_at + lanes->index;
  u32 joined[32] = {};
  for_each_lane(mask, [&](u32 lane) {
    for (u32 other = 0; other < 32; ++other) {
      joined[other] = std::max(joined[other], synced_at[lane][other]);
    }
    joined[lane] = now;
  });
  for_each_lane(mask, [&](u32 lane) { std::memcpy(synced_at[lane], joined, sizeof joined); });
}

inline i64 combine(WarpOperation operation, i64 total, i64 value, u32 lane) {
  switch (operation) {
    case WarpOperation::kBallot:
      return total | value << lane;
    case WarpOperation::kAdd:
      return total + value;
    case WarpOperation::kMin:
      return std::min(total, value);
    case WarpOperation::kMax:
      return std::max(total, value);
    case WarpOperation::kAnd:
      return total & value;
    case WarpOperation::kOr:
      return total | value;
    default:
      return total ^ value;
  }
}

// Replaces each lane's value by its result.
inline void exchange_values(WarpOperation operation, Thread* lanes, u32 mask) {
  i64 given[32];
  for_each_lane(mask, [&](u32 lane) { given[lane] = lanes[lane].value; });
  if (operation == WarpOperation::kShuffle) {
    for_each_lane(mask, [&](u32 lane) {
      const u32 source = lanes[lane].source & 31;
      lanes[lane].value = mask >> source & 1 ? given[source] : i64(random.next());
    });
  } else if (operation == WarpOperation::kMatch) {
    for_each_lane(mask, [&](u32 lane) {
      i64& equal = lanes[lane].value = 0;
      for_each_lane(mask, [&](u32 other) { equal |= i64(given[other] == given[lane]) << other; });
    });
  } else {
    const u32 first = std::countr_zero(mask);
    i64 total = operation == WarpOperation::kBallot ? given[first] << first : given[first];
    for_each_lane(mask & (mask - 1),
                  [&](u32 lane) { total = combine(operation, total, given[lane], lane); });
    for_each_lane(mask, [&](u32 lane) { lanes[lane].value = total; });
  }
}

inline i64 wait_for_lanes(WarpOperation operation, u32 mask, i64 value, u32 source,
                          const void* place) {
  Thread& self = *current;
  wait_in(State::kAtWarpOperation, place);
  if (!(mask & self.lane_bit)) fail("is not in the mask 0x%08X of its own warp operation", mask);
  Thread* lanes = &self - self.index % 32;
  const u32 present = ~0u >> (32 - std::min<u64>(launch.threads - lanes->index, 32));
  self.operation = operation;
  self.mask = mask &= present;
  self.value = value;
  self.source = source;
  u32& waiting = self.block->waiting_lanes[self.index / 32];
  waiting |= self.lane_bit;
  bool complete = (waiting & mask) == mask;
  if (complete) {
    for_each_lane(mask, [&](u32 lane) {
      complete &= lanes[lane].mask == mask && lanes[lane].operation == operation;
    });
  }
  if (complete) {
    waiting &= ~mask;
    if (operation == WarpOperation::kSync) {
      sync_lanes(lanes, mask, mask == present);
    } else {
      exchange_values(operation, lanes, mask);
    }
    for_each_lane(mask, [&](u32 lane) { make_ready(lanes[lane]); });
  }
  pass_turn(kTurnsAtWait);
  return self.value;
}

}  // namespace emulator
