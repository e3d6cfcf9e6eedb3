// Solves the distinct misses of a Unigram model.
//
// One thread runs the CPU's own solver on a piece, so its scores are added in the same order. They
// are doubles and are never multiplied, which leaves a compiler nothing to fuse or to flush.
#include "../core/unigrams.h"
#include "solving.cuh"

namespace gputok {

// A block's path ends. They hold the longest piece, or a short one for every lane.
constexpr u32 kPathEnds = kWarpPieceBytes + 1;
static_assert(kWarp * (kThreadPieceBytes + 1) <= kPathEnds);

// A block is one warp, and takes a piece for each lane. Their path ends lie side by side in shared
// memory, and the lanes for which there is no room wait for another turn:
//
//   lengths   99  599  299  199  49
//   turn 1   [100][600][300]
//   turn 2                  [200][50]
extern "C" __global__ void __launch_bounds__(kWarp)
    find_best_paths(Text text, Unigrams model, Misses misses, u32* answers) {
  __shared__ PathEnd<double> ends[kPathEnds];
  const AllMisses all(misses);
  for (u32 first = blockIdx.x * kWarp; first < all.count(); first += gridDim.x * kWarp) {
    bool waiting = first + threadIdx.x < all.count();
    const u32 start = waiting ? all.start(first + threadIdx.x) : 0;
    const u32 length = waiting ? answers[start] : 0;
    while (__any_sync(kAllLanes, waiting)) {
      const u32 stop = sum_up_to_lane(waiting ? length + 1 : 0);
      if (waiting && stop <= kPathEnds) {
        PathEnd<double>* own = ends + (stop - length - 1);
        u32* answer = answers + start;
        close_answer(answer, model.solve(text.bytes + start, length, own, answer));
        waiting = false;
      }
      __syncwarp();
    }
  }
}

}  // namespace gputok
