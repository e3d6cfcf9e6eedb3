// Stacks, and a switch between them. `swapcontext` would make a system call each time.
#pragma once

#include <cstddef>

// Saves the registers that a callee must keep, stores the stack pointer, and resumes `next`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** saved, void* next);

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .p2align 4
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");
// The last word stands for the return address that a call would have pushed.
constexpr size_t kFrameWords = 8, kResumeWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .p2align 4
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  sub sp, sp, 160
  stp x19, x20, [sp, 0];   stp x21, x22, [sp, 16];  stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48];  stp x27, x28, [sp, 64];  stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96];    stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]
  stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 0];   ldp x21, x22, [sp, 16];  ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48];  ldp x27, x28, [sp, 64];  ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96];    ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]
  ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
  .popsection
)");
constexpr size_t kFrameWords = 20, kResumeWord = 11;
#else
#error "The emulator runs on x86-64 and AArch64."
#endif

namespace emulator {

// The build refuses a kernel whose frame is over half of this. The odd size spreads the tops of
// the stacks, which are all that most threads touch, over the cache's sets.
constexpr size_t kStackBytes = 64 * 1024 + 320;

// A stack pointer from which `switch_fiber` starts `entry`, which must never return.
inline void* prepare_fiber(char* stack, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(stack + kStackBytes) - kFrameWords;
  frame[kResumeWord] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace emulator
