// The part of CUDA C++ that kernels/cuda may use, for the host's compiler.
#pragma once

#include "engine.h"
#include "intrinsics.h"

// The hooks miss a struct that is passed to or returned from a call, so all is inlined.
#define __global__ __attribute__((flatten, noinline))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Each shared variable starts its own 64 KB, so an overrun lands in a gap. The engine swaps the
// contents when it changes block; `used` stops the compiler from assuming that nobody else can.
#define __shared__ static __attribute__((used, aligned(65536)))

#define threadIdx (emulator::Dimensions{emulator::thread_index(), 0, 0})
#define blockIdx (emulator::Dimensions{emulator::block_index(), 0, 0})
#define blockDim (emulator::Dimensions{emulator::block_threads(), 1, 1})
#define gridDim (emulator::Dimensions{emulator::grid_blocks(), 1, 1})
constexpr int warpSize = 32;

using size_t = unsigned long;

namespace emulator {

template <class T>
struct Same {
  using Type = T;
};

// An operand that converts to the type pointed to, as CUDA's overloads let it.
template <class T>
using Operand = typename Same<T>::Type;

enum class Update { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kCompareAndSwap };

template <Update update, class T>
__attribute__((noinline, no_sanitize("thread", "undefined"))) T atomic(T* address, T value,
                                                                       T expected = 0) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  before_atomic(address, sizeof(T), __builtin_return_address(0));
  const T old = *address;
  if (update == Update::kAdd) *address = T(static_cast<unsigned long long>(old) + value);
  if (update == Update::kMin && value < old) *address = value;
  if (update == Update::kMax && value > old) *address = value;
  if (update == Update::kAnd) *address = old & value;
  if (update == Update::kOr) *address = old | value;
  if (update == Update::kXor) *address = old ^ value;
  if (update == Update::kExchange) *address = value;
  if (update == Update::kCompareAndSwap && old == expected) *address = value;
  return old;
}

inline unsigned lane() { return thread_index() & 31; }

template <class T>
inline auto shuffle(unsigned mask, T value, unsigned source) {
  static_assert(T(1) / 2 == 0, "only integers are shuffled");
  return decltype(+value)(warp_operation(WarpOperation::kShuffle, mask, value, source));
}

template <class T>
inline T reduce(WarpOperation operation, unsigned mask, T value) {
  static_assert(sizeof(T) == 4);
  return T(warp_operation(operation, mask, value));
}

// Calls a kernel with the arguments that signatures.py packed.
template <size_t... offsets, class... Parameters>
__attribute__((no_sanitize("thread", "undefined"))) void invoke(void (*kernel)(Parameters...),
                                                                const char* arguments) {
  kernel(*reinterpret_cast<const Parameters*>(arguments + offsets)...);
}

}  // namespace emulator

inline void __syncthreads(unsigned line = __builtin_LINE()) { emulator::barrier(false, line); }
inline int __syncthreads_count(int vote, unsigned line = __builtin_LINE()) {
  return emulator::barrier(vote, line);
}
inline int __syncthreads_or(int vote, unsigned line = __builtin_LINE()) {
  return emulator::barrier(vote, line) != 0;
}
inline int __syncthreads_and(int vote, unsigned line = __builtin_LINE()) {
  return emulator::barrier(!vote, line) == 0;
}
inline void __syncwarp(unsigned mask = ~0u) {
  emulator::warp_operation(emulator::WarpOperation::kSync, mask, 0);
}
// Fences give no order to plain accesses here: data that crosses blocks must be volatile.
inline void __threadfence() {}
inline void __threadfence_block() {}
[[noreturn]] inline void __trap() { emulator::trap(); }

template <class T>
inline auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T>
inline auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = emulator::lane();
  return emulator::shuffle(mask, value, (lane & (width - 1)) >= delta ? lane - delta : lane);
}
template <class T>
inline auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = emulator::lane();
  return emulator::shuffle(mask, value, lane + delta <= (lane | (width - 1)) ? lane + delta : lane);
}
template <class T>
inline auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const unsigned lane = emulator::lane();
  return emulator::shuffle(mask, value, (lane ^ flip) <= (lane | (width - 1)) ? lane ^ flip : lane);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return unsigned(emulator::warp_operation(emulator::WarpOperation::kBallot, mask, vote != 0));
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T>
inline unsigned __match_any_sync(unsigned mask, T value) {
  return unsigned(emulator::warp_operation(emulator::WarpOperation::kMatch, mask, value));
}

#define EMULATOR_REDUCTION(name, operation)                                    \
  template <class T>                                                           \
  inline auto name(unsigned mask, T value) {                                   \
    return emulator::reduce(emulator::WarpOperation::operation, mask, +value); \
  }
EMULATOR_REDUCTION(__reduce_add_sync, kAdd)
EMULATOR_REDUCTION(__reduce_min_sync, kMin)
EMULATOR_REDUCTION(__reduce_max_sync, kMax)
EMULATOR_REDUCTION(__reduce_and_sync, kAnd)
EMULATOR_REDUCTION(__reduce_or_sync, kOr)
EMULATOR_REDUCTION(__reduce_xor_sync, kXor)

#define EMULATOR_ATOMIC(name, update)                                  \
  template <class T>                                                   \
  inline T name(T* address, emulator::Operand<T> value) {              \
    return emulator::atomic<emulator::Update::update>(address, value); \
  }
EMULATOR_ATOMIC(atomicAdd, kAdd)
EMULATOR_ATOMIC(atomicMin, kMin)
EMULATOR_ATOMIC(atomicMax, kMax)
EMULATOR_ATOMIC(atomicAnd, kAnd)
EMULATOR_ATOMIC(atomicOr, kOr)
EMULATOR_ATOMIC(atomicXor, kXor)
EMULATOR_ATOMIC(atomicExch, kExchange)

template <class T>
inline T atomicSub(T* address, emulator::Operand<T> value) {
  return atomicAdd(address, T(0ull - value));
}
template <class T>
inline T atomicCAS(T* address, emulator::Operand<T> expected, emulator::Operand<T> value) {
  return emulator::atomic<emulator::Update::kCompareAndSwap>(address, value, expected);
}

template <class T>
inline T __ldg(const T* address) {
  return *address;
}
template <class T>
inline T __ldcs(const T* address) {
  return *address;
}
template <class T>
inline void __stcs(T* address, emulator::Operand<T> value) {
  *address = value;
}

// The compiler gives the real ones no hooks.
#define memcpy emulator::copy_bytes
#define memset emulator::set_bytes
