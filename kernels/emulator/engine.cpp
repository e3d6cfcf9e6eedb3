// The engine's entry points: for Python, for cuda.h, and for the compiler's sanitizer hooks.
// The sanitizers' own runtimes are not linked. One launch runs at a time in a process.
#include "engine.h"

#include "scheduler.h"

#define CALLER __builtin_return_address(0)

namespace emulator {

unsigned thread_index() { return current->index; }
unsigned block_index() { return current->block->index; }
unsigned block_threads() { return u32(launch.threads); }
unsigned grid_blocks() { return u32(launch.blocks); }

i64 warp_operation(WarpOperation operation, u32 mask, i64 value, u32 source) {
  return wait_for_lanes(operation, mask, value, source, CALLER);
}

u32 barrier(bool vote, u32 line) { return wait_at_barrier(vote, line, CALLER); }

void before_atomic(const volatile void* pointer, u32 bytes, const void* caller) {
  const u64 address = reinterpret_cast<u64>(pointer);
  launch.place = caller;
  if (is_local(address)) fail("uses an atomic on local memory");
  check_access<kAtomicWrite>(pointer, bytes, bytes, caller);
  if (Allocation* allocation = address_space.allocation_at(address)) {
    allocation->count_atomic(address);
  }
}

void copy_bytes(void* target, const void* source, unsigned long bytes) {
  check_access<kRead>(source, bytes, 1, CALLER);
  check_access<kWrite>(target, bytes, 1, CALLER);
  std::memmove(target, source, bytes);
}

void set_bytes(void* target, int value, unsigned long bytes) {
  check_access<kWrite>(target, bytes, 1, CALLER);
  std::memset(target, value, bytes);
}

void trap() {
  launch.place = CALLER;
  fail("calls __trap");
}

}  // namespace emulator

using namespace emulator;

#pragma GCC visibility push(default)
extern "C" {

void emulate(Launch* request) {
  static Scheduler scheduler;
  launch = *request;
  address_space.open();
  scheduler.run();
  address_space.close();
  *request = launch;
}

void __tsan_init() {}

#define ACCESS_HOOK(name, access, bytes, alignment) \
  void __tsan_##name##bytes(void* at) { check_access<access>(at, bytes, alignment, CALLER); }

// A 16-byte hook may be for a struct that needs only 8. Types are checked by `type_mismatch`.
#define ACCESS_HOOKS(bytes)                                          \
  ACCESS_HOOK(read, kRead, bytes, std::min(bytes, 8))                \
  ACCESS_HOOK(write, kWrite, bytes, std::min(bytes, 8))              \
  ACCESS_HOOK(unaligned_read, kRead, bytes, 1)                       \
  ACCESS_HOOK(unaligned_write, kWrite, bytes, 1)                     \
  ACCESS_HOOK(volatile_read, kAtomicRead, bytes, std::min(bytes, 8)) \
  ACCESS_HOOK(volatile_write, kAtomicWrite, bytes, std::min(bytes, 8))

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_read_range(void* at, size_t bytes) { check_access<kRead>(at, bytes, 1, CALLER); }
void __tsan_write_range(void* at, size_t bytes) { check_access<kWrite>(at, bytes, 1, CALLER); }

#define UNDEFINED_HOOK(name, message)    \
  void __ubsan_handle_##name##_abort() { \
    launch.place = CALLER;               \
    fail(message);                       \
  }

UNDEFINED_HOOK(type_mismatch_v1, "uses an address that is misaligned for its type")
UNDEFINED_HOOK(out_of_bounds, "indexes a fixed-size array out of bounds")
UNDEFINED_HOOK(shift_out_of_bounds, "shifts by too much, or shifts a negative number")
UNDEFINED_HOOK(divrem_overflow, "divides by zero, or overflows in a division")
UNDEFINED_HOOK(add_overflow, "overflows a signed addition")
UNDEFINED_HOOK(sub_overflow, "overflows a signed subtraction")
UNDEFINED_HOOK(mul_overflow, "overflows a signed multiplication")
UNDEFINED_HOOK(negate_overflow, "overflows a signed negation")
}
#pragma GCC visibility pop
