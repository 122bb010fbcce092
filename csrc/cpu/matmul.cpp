#include "cpu/matmul.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "cpu/race.h"
#include "cpu/weight_copies.h"
#include "system.h"

namespace hybridload {
namespace {

const TypeKernels& product_of(const Kernels& kernels, const Matrix& matrix) {
  if (matrix.transposed) return kernels.transposed;
  return matrix.may_round && matrix.type->rounded ? *matrix.type->rounded : *matrix.type;
}

// Up to this many tokens, memory sets the pace of a product. For more, arithmetic does.
constexpr int kFewTokens = 4;
// This many fill an AMX tile. Another kernel may be faster for fewer.
constexpr int kManyTokens = 16;

constexpr PrefetchMode kPrefetchModes[] = {{.in_streams = true, .far_ahead = false},
                                           {.in_streams = true, .far_ahead = true},
                                           {.in_streams = false, .far_ahead = false},
                                           {.in_streams = false, .far_ahead = true}};

// Each thread has races of its own: they share no memory, and their cores may be of two kinds.
void multiply_fastest(const TypeKernels& type, const Matrix& matrix, int first_row, int rows,
                      const Batch& batch, uint8_t* scratch) {
  struct Races {
    Race one, few, some, many;
  };
  using AllRaces = std::unordered_map<const TypeKernels*, std::array<Races, 2>>;
  thread_local AllRaces& by_type_and_layout = system::make_for_this_thread<AllRaces>();
  Races& races = by_type_and_layout[&type][static_cast<int>(matrix.layout)];
  const bool is_few = batch.tokens <= kFewTokens;
  Race& race = batch.tokens == 1            ? races.one
               : is_few                     ? races.few
               : batch.tokens < kManyTokens ? races.some
                                            : races.many;
  const int modes = is_few ? std::size(kPrefetchModes) : 1;
  const int64_t work = int64_t{rows} * matrix.columns * (batch.tokens + kUnpackingTokens);
  race.run(modes * (type.rival ? 2 : 1), work, [&](int contender) {
    const TypeKernels& kernels = contender < modes ? type : *type.rival;
    kernels.matmul(matrix, first_row, rows, batch, kPrefetchModes[contender % modes], scratch);
  });
}

template <class Value>
Value load(const uint8_t* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

float from_half(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  float value = std::bit_cast<float>((magnitude << 13) + ((127 - 15) << 23));
  if (magnitude < 0x400) value = magnitude * 0x1p-24f;
  if (magnitude >= 0x7c00) value = std::bit_cast<float>(magnitude << 13 | 0x7f800000);
  return bits & 0x8000 ? -value : value;
}

int stored_row(const Matrix& matrix, int row) { return matrix.first + row * matrix.step; }

float scale_of(const Matrix& matrix, int row, int block_column) {
  const uint8_t* at = matrix.scales.address(stored_row(matrix, row), block_column);
  switch (matrix.scales.type) {
    case ScaleType::kF16:
      return from_half(load<uint16_t>(at));
    case ScaleType::kBF16:
      return std::bit_cast<float>(uint32_t{load<uint16_t>(at)} << 16);
    case ScaleType::kE4M3:
      return (*at & 0x7f) == 0x7f ? NAN : from_half((*at & 0x80) << 8 | (*at & 0x7f) << 7) * 256;
    case ScaleType::kE8M0:
      return *at ? std::bit_cast<float>(uint32_t{*at} << 23) : 0x1p-127f;
    case ScaleType::kF32:
      break;
  }
  return load<float>(at);
}

void apply_scales(const Matrix& matrix, int row, float* values) {
  const ScaleGrid& grid = matrix.scales;
  for (int64_t first = 0, run = grid.groups ? 1 : grid.block_columns; first < matrix.columns;
       first += run) {
    const int block = grid.block_of(static_cast<int>(first));
    const float scale = scale_of(matrix, row, block), factor = grid.factor;
    const float zero = grid.zeros.at(stored_row(matrix, row), block) - kMiddleCode;
    const int64_t end = std::min<int64_t>(matrix.columns, first + run);
    for (int64_t at = first; at < end; ++at) values[at] = (values[at] - zero) * scale * factor;
  }
}

}  // namespace

Encoding encoding_for(const Kernels& kernels, const Matrix& matrix) {
  return product_of(kernels, matrix).encoding;
}

int64_t scratch_for(const Kernels& kernels, const Matrix& matrix) {
  return int64_t{groups_in(matrix.columns)} * product_of(kernels, matrix).scratch_per_group;
}

int64_t most_scratch_for(const Kernels& kernels, int columns) {
  int most = kernels.transposed.scratch_per_group;
  for (int index = 0; index < kernels.type_count; ++index)
    most = std::max(most, kernels.types[index].scratch_per_group);
  return int64_t{groups_in(columns)} * most;
}

void matmul(const Kernels& kernels, const Matrix& matrix, int first_row, int rows,
            const Batch& batch, uint8_t* scratch) {
  each_run(matrix, first_row, rows, [&](const Matrix& source, int first, int count) {
    Batch part = batch;
    part.output += first - first_row;
    multiply_fastest(product_of(kernels, matrix), source, first, count, part, scratch);
  });
  const bool scale_rows = matrix.scales.data && !matrix.type->scale_span;
  if (!scale_rows && !matrix.bias) return;
  for (int token = 0; token < batch.tokens; ++token) {
    float* output = batch.output + token * batch.stride;
    if (scale_rows) {
      for (int row = 0; row < rows; ++row)
        output[row] *= scale_of(matrix, first_row + row, 0) * matrix.scales.factor;
    }
    if (matrix.bias) kernels.axpby(output, 1, matrix.bias + first_row, 1, rows);
  }
}

void dequantize_rows(const Matrix& matrix, int first_row, int rows, float* output) {
  const int together = matrix.step == 1 ? rows : 1;
  for (int done = 0; done < rows; done += together) {
    matrix.type->dequantize(matrix.data + stored_row(matrix, first_row + done) * matrix.row_bytes,
                            int64_t{together} * matrix.columns,
                            output + int64_t{done} * matrix.columns);
  }
  if (!matrix.scales.data) return;
  for (int row = first_row; row < first_row + rows; ++row, output += matrix.columns) {
    apply_scales(matrix, row, output);
  }
}

void read_scale_grid(const Matrix& matrix, float* scales, uint8_t* zero_points) {
  for (int row = 0; row < matrix.rows; ++row) {
    for (int block = 0; block < matrix.scales.width; ++block) {
      *scales++ = scale_of(matrix, row, block);
      *zero_points++ = matrix.scales.zeros.at(stored_row(matrix, row), block);
    }
  }
}

}  // namespace hybridload
