// Stands in for device.h, so that the tests can run the kernels and their launchers on the host.
// Like a GPU, it refuses a misaligned address and an empty grid.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#define HL_INLINE inline
#define HL_UNROLL
#define HL_TABLE inline constexpr

namespace hybridload::gpu {

constexpr int kThreads = 128;

struct Team {
  int64_t number;

  // Threads take turns in an order that depends on the team, so that a race gives wrong answers.
  void each_thread(auto body) const {
    for (int turn = 0; turn < kThreads; ++turn) body(number % 2 ? turn : kThreads - 1 - turn);
  }
};

template <class Kernel>
void launch(const Kernel& kernel, unsigned teams, void*) {
  if (!teams) throw std::runtime_error("invalid configuration argument");
  while (teams--) {
    float shared[kThreads];
    std::fill_n(shared, kThreads, NAN);
    kernel(Team{teams}, shared);
  }
}

inline void check_alignment(const void* address, size_t size) {
  if (reinterpret_cast<uintptr_t>(address) % size) throw std::runtime_error("misaligned address");
}

template <class Value>
Value load(const void* from) {
  check_alignment(from, sizeof(Value));
  return *static_cast<const Value*>(from);
}

template <class Value>
void store(void* to, const Value& value) {
  check_alignment(to, sizeof(Value));
  *static_cast<Value*>(to) = value;
}

inline float as_floats(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }

inline float half_to_float(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fff) << 13, sign = (bits & 0x8000) << 16;
  if (magnitude >= 0x0f800000) return as_floats(sign | magnitude | 0x7f800000);
  return as_floats(sign | magnitude) * 0x1p112f;
}

// Both round to the nearest, ties to even.
inline uint16_t to_half(float value) {
  const uint32_t magnitude = bits_of(value) & 0x7fffffff, sign = bits_of(value) >> 16 & 0x8000;
  if (magnitude >= 143u << 23) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  if (magnitude < 113u << 23) return sign | std::lrint(std::fabs(value) * 0x1p24f);
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

inline uint16_t to_bfloat(float value) {
  return std::isnan(value) ? 0x7fff : (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
}

}  // namespace hybridload::gpu
