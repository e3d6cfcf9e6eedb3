// Two kinds of uninitialised memory: a growing buffer, and a block of huge pages.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace gputok {

// Vector code may read or write this many bytes past the end of a Buffer.
constexpr size_t kSlackBytes = 128;

// Like std::vector, but it does not clear what it adds, and it has slack at its end.
template <typename T>
class Buffer {
 public:
  using value_type = T;

  Buffer() = default;
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer() { std::free(data_); }

  T* data() const { return data_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  T& operator[](size_t i) const { return data_[i]; }

  // Makes room for `count` more, and gives the place where they go.
  T* room(size_t count) {
    if (!data_ || size_ + count > capacity_) grow(size_ + count);
    return end();
  }
  void end_at(const T* end) { size_ = end - data_; }
  void clear() { size_ = 0; }
  T* resize(size_t size) {
    if (!data_ || size > capacity_) grow(size);
    size_ = size;
    return data_;
  }
  void push_back(const T& value) {
    *room(1) = value;
    ++size_;
  }
  void append(const T* values, size_t count) {
    T* to = room(count);
    if (count) std::memcpy(to, values, count * sizeof(T));
    size_ += count;
  }

 private:
  void swap(Buffer& other) {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }
  __attribute__((noinline)) void grow(size_t least) {
    const size_t capacity = std::max(least, capacity_ + capacity_ / 2);
    void* moved = std::realloc(data_, capacity * sizeof(T) + kSlackBytes);
    if (!moved) throw std::bad_alloc();
    data_ = static_cast<T*>(moved);
    capacity_ = capacity;
  }

  T* data_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

// Zeroed memory that costs nothing until it is touched. A large block asks for huge pages, which
// spare a hash table its TLB misses and an output its page faults.
template <typename T>
class Pages {
 public:
  using value_type = T;

  explicit Pages(size_t size) : size_(size), mapped_(round_up(size * sizeof(T) + kSlackBytes)) {
    const bool huge = mapped_ >= kHugePage;
    const size_t asked = mapped_ + (huge ? kHugePage : 0);
    void* at = mmap(nullptr, asked, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (at == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<char*>(at);
    if (!huge) return;
    const size_t skipped = -reinterpret_cast<uintptr_t>(at) % kHugePage;
    if (skipped) munmap(data_, skipped);
    data_ += skipped;
    munmap(data_ + mapped_, kHugePage - skipped);
#ifdef MADV_HUGEPAGE
    madvise(data_, mapped_, MADV_HUGEPAGE);
#endif
  }
  Pages(Pages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(other.size_), mapped_(other.mapped_) {}
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(mapped_, other.mapped_);
    return *this;
  }
  ~Pages() {
    if (data_) munmap(data_, mapped_);
  }

  T* data() const { return reinterpret_cast<T*>(data_); }
  size_t size() const { return size_; }
  T& operator[](size_t i) const { return data()[i]; }

  void shrink(size_t size) {
    const size_t kept = round_up(size * sizeof(T) + kSlackBytes);
    if (kept < mapped_) munmap(data_ + kept, mapped_ - kept);
    size_ = size;
    mapped_ = kept;
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  static constexpr size_t kLargestPage = 64 << 10;  // some Arm kernels use it
  static size_t round_up(size_t bytes) { return bytes + -bytes % kLargestPage; }

  char* data_;
  size_t size_, mapped_;
};

}  // namespace gputok
