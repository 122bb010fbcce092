// What the kernels share: warp reductions, and the vocabulary of csrc/quant for a single lane. On a
// GPU, each thread decodes blocks of its own.
#pragma once

#include <array>
#include <cmath>
#include <numbers>

#include "gating.h"
#ifdef __CUDACC__
#include "cuda/kernels/primitives.h"
#else
#include "cuda/emulator/primitives.h"
#endif

#define HL_LAMBDA
#define HL_UNROLL_ON_GPU HL_UNROLL

namespace hybridload::HL_TARGET {

// Values that are loaded or stored in one instruction.
template <class Element, int kCount>
struct alignas(kCount * sizeof(Element)) Packet {
  Element values[kCount];
};

template <int kCount>
HL_INLINE Packet<float, kCount> load_floats(const float* from) {
  return load<Packet<float, kCount>>(from);
}

using Four = Packet<float, 4>;

// The values times a factor, as halves.
HL_INLINE Packet<uint32_t, 2> as_halves(const Four& four, float factor) {
  const float* x = four.values;
  return {{to_halves(x[0] * factor, x[1] * factor), to_halves(x[2] * factor, x[3] * factor)}};
}

// 32 inputs rounded to 8 bits.
struct alignas(16) InputGroup {
  uint32_t codes[8];
  float scale, sums[2], unused;  // sums of each 16 rounded inputs
};

HL_INLINE float fast_exp(float value) { return fast_exp2(value * std::numbers::log2e_v<float>); }
HL_INLINE float sigmoid(float x) { return fast_inverse(1 + fast_exp(-x)); }

// cap * tanh(x / cap)
HL_INLINE float soft_cap(float x, float cap) {
  return (sigmoid(2 * x * fast_inverse(cap)) - 0.5f) * (2 * cap);
}

// value * activation(gate). One formula without a branch serves all activations but SiTU.
HL_INLINE float gated(float value, float gate, const Gating& gating) {
  using enum Activation;
  const Activation kind = gating.activation;
  const float before = kind == kClampedSwiglu || kind == kClampedSilu ? gating.limit : INFINITY;
  const float after = kind == kSiluThenClamp ? gating.limit : INFINITY;
  const float limit = fminf(before, after);
  gate = gate > before ? before : gate;  // unlike fminf, these comparisons pass NaN on
  value = gating.has_gate ? value : 1;
  if (kind == kSitu) {
    return soft_cap(value, gating.limit) * soft_cap(gate, gating.alpha) * sigmoid(gate);
  }
  value = fabsf(value) > limit ? copysignf(limit, value) : value;
  // In GELU, (1 + tanh(y)) / 2 = sigmoid(2y).
  const float slope = kind == kGeluTanh ? 1.5957691f : kind == kClampedSwiglu ? gating.alpha : 1;
  const float cubic = kind == kGeluTanh ? 1.5957691f * 0.044715f : 0;
  const float exact = gelu_logit(gate, [](float a, float b, float c) { return a * b + c; });
  const float share = sigmoid(kind == kGelu ? exact : (slope + cubic * gate * gate) * gate);
  const float factor = kind == kReluSquared ? fmaxf(gate, 0) : share;
  const float activated = kind == kSigmoid ? share : gate * factor;
  return (value + (kind == kClampedSwiglu)) * (activated > after ? after : activated);
}

HL_INLINE float warp_sum(float value, int lanes = 32) {
  for (int mask = lanes / 2; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}
HL_INLINE float warp_max(float value, int lanes = 32) {
  for (int mask = lanes / 2; mask; mask /= 2) value = fmaxf(value, from_lane_xor(value, mask));
  return value;
}

// The sum over the lanes before this one.
HL_INLINE float warp_sum_before(float value) {
  float before = 0;
  for (int mask = 1; mask < 32; mask *= 2) {
    const float other = from_lane_xor(value, mask);
    if (threadIdx.x & mask) before += other;
    value += other;
  }
  return before;
}

// Whether this is the last of that many blocks to come here. If so, it sees all that the others
// have written, and can do what would otherwise take another launch. No block waits for another.
//
// All of a block's threads call this. It overwrites the first word of shared memory, and leaves the
// counter at 0, as it must find it.
HL_INLINE bool is_last_block(int* counter, int blocks) {
  int& arrived = *reinterpret_cast<int*>(shared_memory());
  sync_block();
  if (!threadIdx.x) {
    fence_for_blocks();
    arrived = fetch_add(counter) + 1;
    if (arrived == blocks) *counter = 0, fence_for_blocks();
  }
  sync_block();
  const bool is_last = arrived == blocks;
  sync_block();
  return is_last;
}

// A lane's share of a group of 32 values that is rounded to 8 bits.
template <int kCount>
struct Rounded {
  uint32_t codes[kCount / 4];
  float scale, sum;  // of the group; and of its 16 rounded values that these are among
};

// Rounds groups of 32 values to 8 bits. All of a warp's lanes call this, and neighbouring ones hold
// neighbouring values.
template <int kCount>
HL_INLINE Rounded<kCount> round_to_bytes(const float (&values)[kCount]) {
  float peak = 0;
  HL_UNROLL for (const float value : values) {
    peak = value == value ? fmaxf(peak, fabsf(value)) : INFINITY;  // a NaN must not be lost
  }
  Rounded<kCount> rounded{.codes = {}, .scale = warp_max(peak, 32 / kCount) / 127, .sum = 0};
  const float inverse = rounded.scale > 1e-36f ? 1 / rounded.scale : 0;
  HL_UNROLL for (int each = 0; each < kCount; ++each) {
    const float code = rintf(values[each] * inverse);
    rounded.codes[each / 4] |= (int(code) & 255u) << each % 4 * 8;
    rounded.sum += code;
  }
  rounded.sum = warp_sum(rounded.sum, 16 / kCount) * rounded.scale;
  return rounded;
}

// `first` is the place of the lane's first value in the group.
template <int kCount>
HL_INLINE void put(InputGroup& group, int first, const Rounded<kCount>& rounded) {
  HL_UNROLL for (int word = 0; word < kCount / 4; ++word) {
    group.codes[first / 4 + word] = rounded.codes[word];
  }
  if (first % 16 == 0) group.sums[first / 16] = rounded.sum;
  if (first == 0) group.scale = rounded.scale;
}

using Words = uint32_t;
using Floats = float;
using Bytes16 = std::array<Words, 4>;

HL_INLINE float broadcast(float value) { return value; }
HL_INLINE float to_float(Words number) { return static_cast<float>(static_cast<int32_t>(number)); }
HL_INLINE Words gather(const uint32_t* table, Words index) { return table[index]; }

// Replaces each byte, which is below 16, by its entry. The table is a constant, so its four words
// become operands, and nothing is loaded.
HL_INLINE Words look_up(const uint8_t (&table)[16], Words nibbles) {
  const auto word = [&](int first) {
    return table[first] | table[first + 1] << 8 | table[first + 2] << 16 |
           Words{table[first + 3]} << 24;
  };
  const Words picks = pick_bytes(nibbles | nibbles >> 4, 0, 0x0020);  // side by side
  return pick_bytes(pick_bytes(word(0), word(4), picks), pick_bytes(word(8), word(12), picks),
                    0x3210 | (picks & 0x8888) >> 1);
}

// The four bytes that start `skew` bytes into the first of two neighbouring words.
HL_INLINE Words word_at(Words low, Words high, int skew) {
  return static_cast<Words>((uint64_t{high} << 32 | low) >> 8 * skew);
}

// What a decoder reads. It may load up to three bytes on either side, so matrices are aligned and
// padded.
template <class Type>
struct PackedBlock {
  static constexpr int kAlignment = Type::kBytes % 16 == 0 ? 16 : Type::kBytes & -Type::kBytes;
  const uint8_t* start;

  HL_INLINE Bytes16 load16(int offset) const {
    const uint8_t* at = start + offset;
    if (kAlignment == 16 && offset % 16 == 0) {
      const auto words = load<Packet<Words, 4>>(at);
      return {words.values[0], words.values[1], words.values[2], words.values[3]};
    }
    const int skew =
        kAlignment >= 4 ? offset % 4 : (reinterpret_cast<uintptr_t>(start) + offset % 4) % 4;
    Bytes16 bytes;
    Words low = load<Words>(at - skew);
    HL_UNROLL for (int word = 0; word < 4; ++word) {
      const Words high = word < 3 || skew ? load<Words>(at - skew + 4 * word + 4) : 0;
      bytes[word] = word_at(low, high, skew);
      low = high;
    }
    return bytes;
  }
};

}  // namespace hybridload::HL_TARGET
