// Runs the blocks of a launch in a seeded order, a few at a time.
#pragma once

#include <numeric>
#include <vector>

#include "memory.h"

namespace emulator {

[[noreturn]] inline void run_thread() {
  launch.entry(launch.arguments);
  current->state = State::kFinished;
  --current->block->unfinished;
  patience_left = i64(launch.patience);
  pass_turn(kTurnsAtWait);
  __builtin_unreachable();
}

class Scheduler {
 public:
  // Stops at the first fault, which is left in `launch`.
  void run() {
    if (launch.blocks > kMaxBlocks) return refuse("is one of more blocks than can be emulated");
    if (!blocks_ || !stacks_) return refuse("needs more memory for stacks than the host has");
    random.state = launch.seed;
    patience_left = i64(launch.patience);
    now = 0;
    shuffle_blocks();
    std::vector<Block*> resident;
    for (u32 slot = 0; slot < kResidentBlocks && slot < launch.blocks; ++slot) {
      resident.push_back(&blocks_[slot]);
      blocks_[slot].slot = slot;
      blocks_[slot].unfinished = 0;
      std::memset(blocks_[slot].lane_synced_at, 0, launch.threads * sizeof(u32[32]));
    }
    while (!resident.empty() && !launch.fault[0]) {
      const auto block = resident.begin() + random.below(u32(resident.size()));
      const bool fresh = (*block)->unfinished == 0;
      if (fresh && unstarted_.empty()) {
        resident.erase(block);
        continue;
      }
      if (fresh) start(**block);
      for (Variable& variable : address_space.variables) variable.give_to(**block, fresh);
      resume(**block);
    }
  }

 private:
  static void refuse(const char* reason) {
    std::snprintf(launch.fault, sizeof launch.fault, "%s", reason);
  }

  void shuffle_blocks() {
    unstarted_.resize(launch.blocks);
    std::iota(unstarted_.begin(), unstarted_.end(), 0);
    for (u32 left = u32(launch.blocks); left > 1; --left) {
      std::swap(unstarted_[left - 1], unstarted_[random.below(left)]);
    }
  }

  void start(Block& block) {
    block.index = unstarted_.back();
    unstarted_.pop_back();
    block.unfinished = u32(launch.threads);
    block.synced_at = block.arrived = block.votes = block.ready_count = 0;
    std::memset(block.waiting_lanes, 0, sizeof block.waiting_lanes);
    for (u32 index = 0; index < launch.threads; ++index) {
      Thread& thread = block.threads[index];
      thread.stack = &stacks_[(block.slot * kMaxThreads + index) * kStackBytes];
      thread.stack_pointer = prepare_fiber(thread.stack, run_thread);
      thread.block = &block;
      thread.index = index;
      thread.warp = block.index << kWarpBits | index / 32;
      thread.lane_bit = 1u << index % 32;
      thread.warp_synced_at = 0;
      make_ready(thread);
    }
  }

  // Runs threads of `block` until they hand the turn back.
  static void resume(Block& block) {
    if (block.ready_count == 0) {
      report_deadlock(block);
    } else {
      u16& pick = block.ready[random.below(block.ready_count)];
      current = &block.threads[pick];
      pick = block.ready[--block.ready_count];
      switch_fiber(&scheduler_stack, current->stack_pointer);
    }
    launch.block = block.index;
    launch.thread = current->index;
  }

  // A thread at a warp operation is blamed first, since it also keeps others at a barrier.
  static void report_deadlock(Block& block) {
    Thread* const first = block.threads;
    Thread* const end = first + launch.threads;
    const auto in = [](State state) { return [=](Thread& other) { return other.state == state; }; };
    current = std::find_if(first, end, in(State::kAtWarpOperation));
    const bool in_warp = current != end;
    if (!in_warp) current = std::find_if(first, end, in(State::kAtBarrier));
    const Thread* absent = std::find_if(first, end, [&](Thread& other) {
      if (!in_warp) return other.state != State::kAtBarrier;
      return other.warp == current->warp && current->mask & other.lane_bit &&
             (other.state != State::kAtWarpOperation || other.mask != current->mask ||
              other.operation != current->operation);
    });
    launch.place = current->place;
    std::snprintf(launch.fault, sizeof launch.fault,
                  "waits at a %s that thread %u never reaches, because it %s",
                  in_warp ? "warp operation" : "barrier", absent->index,
                  absent->state == State::kFinished ? "has returned" : "waits elsewhere");
  }

  Zeroed<Block> blocks_{kResidentBlocks};
  Zeroed<char> stacks_{kResidentBlocks * kMaxThreads * kStackBytes};
  std::vector<u32> unstarted_;
};

}  // namespace emulator
