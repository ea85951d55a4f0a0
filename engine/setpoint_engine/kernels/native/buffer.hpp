// Memory that one operation after another reuses. Growing it loses what it held.
#pragma once
#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

#include "simd.hpp"

class Buffer {
 public:
  template <class T> T* hold(int64_t count) {
    if (int64_t bytes = std::max<int64_t>(1, count * sizeof(T)); bytes > bytes_) grow(bytes);
    return static_cast<T*>(memory_.get());
  }

 private:
  // Huge pages take fewer faults, and lie evenly over the sets of L2.
  NOINLINE void grow(int64_t bytes) {
    constexpr int64_t kHugePage = 2 << 20;
    int64_t alignment = bytes >= kHugePage / 2 ? kHugePage : 64;
    memory_.reset();
    bytes_ = round_up(bytes, alignment);
    memory_.reset(std::aligned_alloc(alignment, bytes_));
    if (!memory_) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    if (alignment == kHugePage) madvise(memory_.get(), bytes_, MADV_HUGEPAGE);
#endif
  }

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  int64_t bytes_ = 0;
};
