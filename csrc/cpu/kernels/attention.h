// The two steps of attention that follow the scores, which are an ordinary matrix product.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "quant/floats.h"
#include "quant/plain.h"

namespace hybridload::HL_TARGET {

inline SoftmaxPart exponentiate(float* scores, int begin, int end, int count, float scale) {
  Ints positions{};
  for (int lane = 0; lane < kLanes; ++lane) positions[lane] = lane;
  const auto visible = [&](int at, Floats inside, Floats outside) HL_LAMBDA {
    if (at >= begin && at + kLanes <= end) return inside;
    return (positions + at >= begin) & (positions + at < end) ? inside : outside;
  };
  Floats largest = broadcast(-__builtin_inff()), sums{};
  for (int at = 0; at < count; at += kLanes) {
    largest = visible(at, max(load<Floats>(scores + at) * scale, largest), largest);
  }
  const float top = max_of(largest);
  for (int at = 0; at < count; at += kLanes) {
    const Floats weights = visible(at, exp(load<Floats>(scores + at) * scale - top), Floats{});
    store(scores + at, weights);
    sums += weights;
  }
  return {top, sum_of(sums)};
}

struct ValueRows {
  const uint8_t* data;
  int64_t row_bytes;
  int positions;
  int first_column;
};

HL_INLINE Floats load_values(F16, const uint8_t* row, int column) {
  return load_halves(row + 2 * column);
}

HL_INLINE Floats load_values(Q8_0, const uint8_t* row, int column) {
  const uint8_t* block = row + column / kGroup * Q8_0::kBytes;
  const Vector<uint16_t> scale = Vector<uint16_t>{} + load<uint16_t>(block);
  return to_float(load_bytes(block + 2 + column % kGroup)) * load_halves(&scale);
}

template <class Type, int kVectors, int kQueries = 6>
void weigh_tile(const float* weights, int queries, ValueRows values, float* output, int width) {
  if constexpr (kQueries > 1) {
    if (queries < kQueries) {
      return weigh_tile<Type, kVectors, kQueries - 1>(weights, queries, values, output, width);
    }
  }
  Floats sums[kQueries][kVectors] = {};
  for (int64_t position = 0; position < values.positions; ++position) {
    const uint8_t* row = values.data + position * values.row_bytes;
    Floats value[kVectors];
    HL_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      const int column = values.first_column + vector * kLanes;
      if (vector * kLanes % kGroup == 0) {
        __builtin_prefetch(row + column / kGroup * Type::kBytes + 32 * values.row_bytes);
      }
      value[vector] = load_values(Type{}, row, column);
    }
    HL_UNROLL for (int query = 0; query < kQueries; ++query) {
      const Floats weight = broadcast(weights[query * kSegment + position]);
      HL_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        sums[query][vector] = fma(value[vector], weight, sums[query][vector]);
      }
    }
  }
  HL_UNROLL for (int query = 0; query < kQueries; ++query) {
    HL_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
      store(output + query * width + vector * kLanes, sums[query][vector]);
    }
  }
}

template <class Type>
void weigh_values(const float* weights, int queries, const uint8_t* values, int64_t row_bytes,
                  int positions, int width, float* output) {
  const auto weigh_columns = [&](auto weigh, int vectors, int column) {
    for (; width - column >= vectors * kLanes; column += vectors * kLanes) {
      for (int query = 0; query < queries; query += 6) {
        weigh(weights + query * kSegment, queries - query, {values, row_bytes, positions, column},
              output + query * width + column, width);
      }
    }
    return column;
  };
  // Few queries leave registers for more columns, and need them to hide the latency of the sums.
  int done = queries <= 2
                 ? weigh_columns(weigh_tile<Type, 2 * kValueVectors, 2>, 2 * kValueVectors, 0)
                 : 0;
  done = weigh_columns(weigh_tile<Type, kValueVectors>, kValueVectors, done);
  weigh_columns(weigh_tile<Type, 2>, 2, done);
}

using WeighValues = decltype(TypeKernels::weigh_values);
template <class Type>
constexpr WeighValues kWeighValues = nullptr;
template <>
inline constexpr WeighValues kWeighValues<F16> = weigh_values<F16>;
template <>
inline constexpr WeighValues kWeighValues<Q8_0> = weigh_values<Q8_0>;

}  // namespace hybridload::HL_TARGET
