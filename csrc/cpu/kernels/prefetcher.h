// Asks for the bytes that come next, a little at a time.
//
// Kernels read several rows side by side, a pattern that the hardware does not foresee, and a core
// only reaches its bandwidth if requests are in flight throughout the arithmetic.
#pragma once

#include <cstdint>

namespace hybridload::HL_TARGET {

// As __builtin_prefetch numbers them. The second holds bytes whose turn is still far off.
enum class CacheLevel { kFirst = 3, kSecond = 2 };

class Prefetcher {
 public:
  HL_INLINE Prefetcher(const void* start, int64_t bytes, int steps)
      : next_(reinterpret_cast<uintptr_t>(start)),
        stride_(steps ? (bytes + steps - 1) / steps : 0) {}

  template <CacheLevel kLevel = CacheLevel::kFirst>
  HL_INLINE void step() {
    for (int64_t at = 0; at < stride_; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + at), 0, static_cast<int>(kLevel));
    }
    next_ += stride_;
  }

 private:
  uintptr_t next_;  // may run past the mapping, which a prefetch ignores
  int64_t stride_;
};

}  // namespace hybridload::HL_TARGET
