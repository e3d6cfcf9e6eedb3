// Solves the distinct misses of a WordPiece or word-level model.
#include "../core/word_pieces.h"
#include "solving.cuh"

namespace gputok {

constexpr u32 kWordThreads = 128;

// Each token starts where the one before it ends, so a piece has work for only one thread.
extern "C" __global__ void __launch_bounds__(kWordThreads)
    match_word_pieces(Text text, WordPieces model, Misses misses, u32* answers) {
  const AllMisses all(misses);
  for (u32 i = thread_index(); i < all.count(); i += gridDim.x * kWordThreads) {
    const u32 start = all.start(i);
    u32* answer = answers + start;
    close_answer(answer, model.solve(text.bytes + start, *answer, answer));
  }
}

}  // namespace gputok
