// Turns packed bytes into runs of floats, with the decoders that the CPU uses too.
//
// A reader takes one unit of `kValues` values and `kBytes` bytes, and calls emit(column, run).
#pragma once

#include "cuda/lanes.h"
#include "cuda/matrix.h"
// The decoders are written in terms of lanes.h.
#include "quant/types.h"

namespace hybridload::gpu {

// What a decoder reads. The block's address is a multiple of `kAlignment`.
template <int kAlignment>
struct PackedBlock {
  const uint8_t* start;

  HL_INLINE Quad quad(int offset) const {
    const uint8_t* at = start + offset;
    if (kAlignment == 16 && offset % 16 == 0) {
      const auto words = load<Packet<Words, 4>>(at);
      return {words.values[0], words.values[1], words.values[2], words.values[3]};
    }
    // Otherwise the whole words around the bytes are loaded, which the matrix's padding allows.
    const int skew = kAlignment >= 4 ? offset % 4 : reinterpret_cast<uintptr_t>(at) % 4;
    Quad quad;
    Words low = load<Words>(at - skew);
    HL_UNROLL for (int word = 0; word < 4; ++word) {
      const Words high = word < 3 || skew ? load<Words>(at - skew + 4 * word + 4) : 0;
      quad[word] = static_cast<Words>((uint64_t{high} << 32 | low) >> 8 * skew);
      low = high;
    }
    return quad;
  }
};

HL_INLINE void expand(const FloatGroup& group, float (&run)[32]) {
  HL_UNROLL for (int at = 0; at < 32; ++at) run[at] = group.values[at];
}

template <class Type>
HL_INLINE void expand(const typename Type::Group& group, float (&run)[32]) {
  constexpr int kSpan = Type::kCoding.span, kZero = Type::kCoding.zero;
  HL_UNROLL for (int at = 0; at < 32; ++at) {
    // A code in the low bits of 2^23 is a float, at a fraction of a conversion's cost.
    const float code = as_floats(0x4b000000u | field(group.codes[at / 4], at % 4 * 8, 8));
    run[at] = (code - (0x1p23f + kZero)) * group.scale[at / kSpan];
    if constexpr (Type::kCoding.has_min) run[at] -= group.min[at / kSpan];
  }
}

template <class Type>
struct BlockReader {
  static constexpr int kValues = Type::kValues, kBytes = Type::kBytes, kRun = 32;

  HL_INLINE static void read(const uint8_t* block, auto emit) {
    constexpr int kAlignment = kBytes % 16 == 0 ? 16 : kBytes & -kBytes;
    int column = 0;
    Type::decode(PackedBlock<kAlignment>{block}, [&](const typename Type::Group& group) {
      float run[kRun];
      if constexpr (FloatingType<Type>) {
        expand(group, run);
      } else {
        expand<Type>(group, run);
      }
      emit(column, run);
      column += kRun;
    });
  }
};

// For floats whose rows are not whole blocks.
template <FloatingType Type>
struct ElementReader {
  static constexpr int kValues = 1, kBytes = sizeof(typename Type::Element), kRun = 1;

  HL_INLINE static void read(const uint8_t* element, auto emit) {
    float run[kRun] = {Type::widen(load<typename Type::Element>(element))};
    emit(0, run);
  }
};

// The factor for one unit, which never straddles two of them.
HL_INLINE float scale_at(const Matrices& form, const uint8_t* matrix, int row, int column) {
  if (!form.scales_at) return 1;
  const int width = (form.columns - 1) / form.block_columns + 1;
  const int64_t index = int64_t{row / form.block_rows} * width + column / form.block_columns;
  const uint8_t* scales = matrix + form.scales_at;
  if (!form.exponents) return load<float>(scales + 4 * index);
  return as_floats(scales[index] ? Words{scales[index]} << 23 : 1u << 22);
}

template <class Reader>
HL_INLINE const uint8_t* unit_at(const Matrices& form, const uint8_t* matrix, int row, int unit) {
  return matrix + (int64_t{row} * (form.columns / Reader::kValues) + unit) * Reader::kBytes;
}

}  // namespace hybridload::gpu
