// Packs floats into the types that need no search for their scales. The bytes equal those of the
// `gguf` package. Each function pads the last group with zeros.
#pragma once

#include "cpu/kernels/encode.h"
#include "quant/floats.h"
#include "quant/plain.h"

namespace hybridload::HL_TARGET {

using Quantize = void (*)(const float* values, int count, uint8_t* output);

HL_INLINE void store_half(uint8_t* output, float value) {
  uint8_t halves[2 * kLanes];
  store_halves(halves, broadcast(value));
  std::memcpy(output, halves, 2);
}

inline void quantize_f16(const float* values, int count, uint8_t* output) {
  each_group(values, count, [&](int index, const float* group) HL_LAMBDA {
    for (int at = 0; at < kGroup; at += kLanes) {
      store_halves(output + index * int64_t{F16::kBytes} + 2 * at, load<Floats>(group + at));
    }
  });
}

inline void quantize_q8_0(const float* values, int count, uint8_t* output) {
  each_group(values, count, [&](int index, const float* group) HL_LAMBDA {
    uint8_t* block = output + index * int64_t{Q8_0::kBytes};
    const float scale = largest_magnitude(group) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    store_half(block, scale);
    for (int at = 0; at < kGroup; at += kLanes) {
      const Floats scaled = load<Floats>(group + at) * inverse;
      const Floats nudge = scaled < 0 ? broadcast(-0.49999997f) : broadcast(0.49999997f);
      store_bytes(block + 2 + at,
                  __builtin_convertvector(scaled + nudge, Ints));  // ties go outward
    }
  });
}

// The value of the largest magnitude becomes -8, the one code that has no opposite.
inline void quantize_q4_0(const float* values, int count, uint8_t* output) {
  each_group(values, count, [&](int index, const float* group) HL_LAMBDA {
    uint8_t* block = output + index * int64_t{Q4_0::kBytes};
    const float largest = largest_magnitude(group);
    int peak = 0;
    while (__builtin_fabsf(group[peak]) != largest && group[peak] == group[peak]) ++peak;
    const float scale = group[peak] / -8, inverse = largest > 1e-30f ? 1 / scale : 0;
    store_half(block, scale);
    uint8_t codes[kGroup];
    for (int at = 0; at < kGroup; at += kLanes) {
      const Floats shifted = min(load<Floats>(group + at) * inverse + 8.5f, broadcast(15));
      store_bytes(codes + at, __builtin_convertvector(shifted, Ints));
    }
    for (int at = 0; at < 16; ++at) block[2 + at] = codes[at] | codes[at + 16] << 4;
  });
}

template <class Type>
constexpr Quantize kQuantize = nullptr;
template <>
inline constexpr Quantize kQuantize<F32> = encode_float;
template <>
inline constexpr Quantize kQuantize<F16> = quantize_f16;
template <>
inline constexpr Quantize kQuantize<BF16> = encode_bfloat;
template <>
inline constexpr Quantize kQuantize<Q8_0> = quantize_q8_0;
template <>
inline constexpr Quantize kQuantize<Q4_0> = quantize_q4_0;

}  // namespace hybridload::HL_TARGET
