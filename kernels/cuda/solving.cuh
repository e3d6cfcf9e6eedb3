// For models whose solver in kernels/core takes a piece of any length in one thread.
#pragma once

#include "pieces.cuh"

namespace gputok {

// Both lists of misses as one. The long pieces come first, since those finish last.
class AllMisses {
 public:
  GPUTOK_INLINE explicit AllMisses(Misses misses)
      : misses_(misses),
        long_(misses.counts[kWarpMisses]),
        count_(long_ + misses.counts[kThreadMisses]) {}

  GPUTOK_INLINE u32 count() const { return count_; }
  GPUTOK_INLINE u32 start(u32 index) const {
    return index < long_ ? misses_.for_warp(index) : misses_.for_thread(index - long_);
  }

 private:
  Misses misses_;
  u32 long_;
  u32 count_;
};

// Makes an answer of the `count` ids that a solver has written there.
GPUTOK_INLINE void close_answer(u32* answer, u32 count) {
  *answer = count ? *answer | count << kIdBits : 0;
}

}  // namespace gputok
