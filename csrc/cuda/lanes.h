// The vocabulary of csrc/quant for a single lane: on a GPU, each thread decodes blocks of its own.
#pragma once

#include <array>

#ifdef __CUDACC__
#include "cuda/device.h"
#else
#include "cuda/emulator.h"
#endif

#define HL_TARGET gpu
#define HL_LAMBDA

namespace hybridload::gpu {

using Words = uint32_t;
using Floats = float;
using Quad = std::array<Words, 4>;

HL_INLINE float broadcast(float value) { return value; }
HL_INLINE float to_float(Words number) { return static_cast<float>(static_cast<int32_t>(number)); }
HL_INLINE Words gather(const uint32_t* table, Words index) { return table[index]; }

// Replaces each byte, which is below 16, by its entry in the table.
HL_INLINE Words look_up(const uint8_t (&table)[16], Words nibbles) {
  Words entries = 0;
  HL_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    entries |= Words{table[nibbles >> shift & 15]} << shift;
  }
  return entries;
}

// Values that are loaded or stored in one instruction.
template <class Element, int kCount>
struct alignas(kCount * sizeof(Element)) Packet {
  Element values[kCount];
};

}  // namespace hybridload::gpu
