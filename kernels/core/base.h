// Types and markers for code that is compiled for both the CPU and the GPU.
// NVRTC has no standard headers, so nothing in kernels/core includes one.
#pragma once

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define GPUTOK_INLINE __device__ __forceinline__
#else
#define GPUTOK_INLINE inline __attribute__((always_inline))
#endif

namespace gputok {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr u32 kNone = 0xFFFFFFFFu;

// The bit for two neighbouring bytes, in a table of 65,536 bits.
GPUTOK_INLINE bool has_byte_pair(const u32* bits, u32 first, u32 second) {
  const u32 bit = first | second << 8;
  return bits[bit >> 5] >> (bit & 31) & 1;
}

}  // namespace gputok
