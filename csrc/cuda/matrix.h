// What the GPU's kernels take, and their launchers. Pointers are the device's; no launch waits.
#pragma once

#include <cstdint>
#include <string_view>

namespace hybridload::gpu {

// Matrices of one form, `stride` bytes apart. Each starts on a multiple of 16 bytes and is padded
// to one. Its rows follow each other, still packed, and then come its scales if they lie apart.
struct Matrices {
  const uint8_t* data;
  int64_t stride;
  int rows, columns;
  int64_t scales_at;  // 0 if there are none
  bool exponents;     // the scales are bytes that mean 2^(x - 127), rather than f32
  int block_rows, block_columns;
};

enum class FloatType { kF32, kF16, kBF16 };

struct Dequantization {
  Matrices matrices;
  int count;  // of matrices
  int first_row, rows;
  void* output;  // [count, rows, columns]
  FloatType output_type;
};

// Each token's input times each of its matrices. For a token's experts, these are cache slots.
struct Product {
  Matrices matrices;
  const int32_t* slots;  // [tokens, per_token]; negative gives zeros; null means the first matrix
  const float* inputs;   // [tokens, columns], on a multiple of 16 bytes
  int tokens, per_token;
  float* output;  // [tokens, per_token, rows]
};

void dequantize(std::string_view type, const Dequantization&, void* stream);
void multiply(std::string_view type, const Product&, void* stream);

}  // namespace hybridload::gpu
