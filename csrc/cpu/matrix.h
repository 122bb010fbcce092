// A weight matrix, as a view of packed bytes that someone else owns.
#pragma once

#include <cstdint>

namespace hybridload {

// Scales kept in a tensor of their own: one for each block of stored rows and columns.
struct ScaleGrid {
  const uint8_t* data = nullptr;
  bool exponents = false;  // bytes that mean 2^(x - 127), rather than f32
  int block_rows = 1;
  int block_columns = 1;
  int width = 0;  // scales in one row of the grid

  // Writes one scale for each of the stored rows `first`, `first + step`, ...
  void gather(int first, int step, int count, int block_column, float* scales) const;
};

struct TypeKernels;

struct Matrix {
  const TypeKernels* type = nullptr;
  const uint8_t* data = nullptr;
  int64_t row_bytes = 0;
  int rows = 0;
  int columns = 0;
  // Row r is stored row `first + r * step`. If transposed, it is that stored column instead.
  int first = 0;
  int step = 1;
  bool transposed = false;
  ScaleGrid scales;
  const float* bias = nullptr;
};

// Encoded input rows, and where their products go: output[token * stride + row - first row].
struct Batch {
  const uint8_t* const* inputs;
  int tokens;
  float* output;
  int64_t stride;
};

}  // namespace hybridload
