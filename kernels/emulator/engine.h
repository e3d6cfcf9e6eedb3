// What an emulated kernel calls in the engine. Kernels are built with the compiler's sanitizer
// hooks and the engine is not, so the two are separate libraries.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

struct Dimensions {
  unsigned x, y, z;
};

// `const` holds because a fiber never changes its place in the grid.
__attribute__((const)) unsigned thread_index();
__attribute__((const)) unsigned block_index();
__attribute__((const)) unsigned block_threads();
__attribute__((const)) unsigned grid_blocks();

enum class WarpOperation { kSync, kShuffle, kBallot, kMatch, kAdd, kMin, kMax, kAnd, kOr, kXor };

// Waits for the lanes in `mask`. `source` is the lane that a shuffle reads.
long long warp_operation(WarpOperation operation, unsigned mask, long long value,
                         unsigned source = 0);

// Waits for the block, and counts the threads that voted. `line` tells barriers apart.
unsigned barrier(bool vote, unsigned line);

// Lets other threads run, then checks an atomic update that the caller is about to make.
void before_atomic(const volatile void* address, unsigned bytes, const void* caller);

void copy_bytes(void* target, const void* source, unsigned long bytes);
void set_bytes(void* target, int value, unsigned long bytes);
[[noreturn]] void trap();

}  // namespace emulator
#pragma GCC visibility pop
