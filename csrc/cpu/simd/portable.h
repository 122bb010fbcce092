// What an instruction set must supply, written for any little-endian CPU.
#pragma once

#define HL_LANES 4
#include "cpu/simd/vectors.h"

namespace hybridload::HL_TARGET {

// These are as large as the registers allow.
constexpr int kRegisterTokens = 1;  // tokens that are multiplied while the weights are decoded
constexpr int kTileTokens = 2;      // tokens that pass two vectors of rows together
constexpr int kValueVectors = 2;    // vectors of keys or values that six queries pass together

// A tile begins by touching all its rows, so its last bytes must be asked for this much before
// that. On x86 the distance is the best of those measured.
constexpr int kPrefetchLead = 1024;

HL_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// Converts the f16 in the low half of each word.
HL_INLINE Floats half_to_float(Words bits) {
  const Words magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112u << 23);
  const Words subnormal = (Words)(to_float(magnitude) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return as_floats((magnitude >= 0x7c00 ? normal | 0x7f800000u : finite) | (bits & 0x8000) << 16);
}

HL_INLINE Floats load_halves(const void* from) {
  return half_to_float(__builtin_convertvector(load<Vector<uint16_t>>(from), Words));
}

// Rounds to the nearest f16, ties to even.
HL_INLINE void store_halves(void* to, Floats values) {
  const Words magnitude = (Words)abs(values);
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(abs(values) + 0.5f) & 0x7ff;  // floats near 0.5 step by 2^-24
  const Words beyond = magnitude > 0x7f800000u ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words finite = magnitude < 113u << 23 ? subnormal : normal;
  const Words bits = (magnitude >= 143u << 23 ? beyond : finite) | ((Words)values >> 16 & 0x8000);
  store(to, __builtin_convertvector(bits, Vector<uint16_t>));
}

HL_INLINE Ints load_bytes(const void* from) {
  return __builtin_convertvector(load<Vector<int8_t>>(from), Ints);
}

// Narrows numbers from -127 to 127 to a byte each.
HL_INLINE void store_bytes(void* to, Ints numbers) {
  store(to, __builtin_convertvector(numbers, Vector<int8_t>));
}

// Replaces each byte, which is below 16, by its entry in the table. It goes byte by byte, so
// inlining it gains little, and costs much time in the compiler.
HL_NOINLINE Words look_up(const uint8_t (&table)[16], Words nibbles) {
  auto bytes = (Vector<uint8_t, 4 * kLanes>)nibbles;
  for (int index = 0; index < 4 * kLanes; ++index) bytes[index] = table[bytes[index]];
  return (Words)bytes;
}

// Lane r of word w is the four bytes at offset + 4w in row r.
HL_INLINE Bytes16 load_quad(const Strided& rows, int offset) {
  const auto row = [&](int lane) { return rows.at<Words>(lane, offset); };
  const auto low = [](Words a, Words b) { return Words{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Words a, Words b) { return Words{a[2], b[2], a[3], b[3]}; };
  const Words first[2] = {low(row(0), row(2)), low(row(1), row(3))};
  const Words last[2] = {high(row(0), row(2)), high(row(1), row(3))};
  return {low(first[0], first[1]), high(first[0], first[1]), low(last[0], last[1]),
          high(last[0], last[1])};
}

HL_INLINE Floats square_root(Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
}

// Each signed byte times 256.
HL_INLINE Shorts load_high_bytes(const void* from) {
  return __builtin_convertvector(load<Vector<int8_t, 2 * kLanes>>(from), Shorts) * 256;
}

// a * b / 2^15, rounded to the nearest. Ties go up.
HL_INLINE Shorts multiply_fractions(Shorts a, Shorts b) {
  for (int lane = 0; lane < 2 * kLanes; ++lane) a[lane] = (a[lane] * b[lane] + 0x4000) >> 15;
  return a;
}

// Sums, in each lane, the products of two pairs of signed 16-bit numbers. The sum wraps around.
struct PairDot {
  Words sum;

  HL_INLINE void add(Words a, Words b) {
    sum += (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16));
    sum += (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
  }
  HL_INLINE Ints total() const { return (Ints)sum; }
};

// Sums, in each lane, the products of four codes with the same four signed input bytes.
// `step` counts the calls from 0 to at most 7. Where `kSigned`, the codes come less 128.
template <int kMaxCode>
struct ByteDot {
  static constexpr bool kSigned = false;
  Ints sum;

  HL_INLINE void add(int, Words codes, uint32_t inputs) {
    const Words all = Words{} + inputs;
    const Shorts products[2] = {(Shorts)(codes & 0x00ff00ffu) * ((Shorts)(all << 8) >> 8),
                                (Shorts)(codes >> 8 & 0x00ff00ffu) * ((Shorts)all >> 8)};
    for (const Shorts pair : products)
      sum += ((Ints)((Words)pair << 16) >> 16) + ((Ints)pair >> 16);
  }
  HL_INLINE Ints total() const { return sum; }
};

}  // namespace hybridload::HL_TARGET
