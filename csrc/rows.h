// The operations that touch one token's row of activations alone.
// hybridload/program/operations.py says what each computes.
//
// They are plain data, which a GPU's kernel takes as it is. Where a `run` follows one, that is its
// kernel on every device. Its `row` has `at` and `position`, and divides loops among its threads
// with `each` and `each_head`.
#pragma once

#include <cmath>
#include <optional>

#include "fields.h"
#include "gating.h"

#ifdef __CUDACC__
#define HL_ROW __device__ __forceinline__
#else
#define HL_ROW inline
#endif

namespace hybridload {

enum class Reduction { kSum, kMax };

namespace op {

// Each device has a kernel of its own for the next seven.

struct RmsNorm {
  Slot x, output;
  Constants<> weights;
  float epsilon;
  HL_RECORD(RmsNorm, x, weights, epsilon, output)
  void check() const { require(weights.size == x.width && covers(output, x), "a misshapen norm"); }
};

struct LayerNorm {
  Slot x, output;
  Constants<> weights, biases;
  float epsilon;
  HL_RECORD(LayerNorm, x, weights, biases, epsilon, output)
  void check() const {
    require(weights.size == x.width && biases.is_absent_or_has(x.width) && covers(output, x),
            "a misshapen norm");
  }
};

struct Add {
  Slot x, y;
  float scale;
  HL_RECORD(Add, x, y, scale)
  void check() const { require(covers(y, x), "a misshapen sum"); }
};

struct Gate {
  Slot x, gates;
  Gating gating;
  HL_RECORD(Gate, x, gates, gating)
  void check() const {
    require(gates.heads >= x.heads && (gates.width == 1 || gates.width == x.width),
            "a misshapen gate");
  }
};

struct KeepLogitRows {
  Slot x, output;
  HL_RECORD(KeepLogitRows, x, output)
  void check() const { require(x.width == output.width, "a misshapen copy"); }
};

struct RopeAngles {
  Constants<double> frequencies;
  float scale;
  int delay;
  Slot output;
  std::optional<Slot> offsets;
  Constants<> axes;  // whole numbers
  HL_RECORD(RopeAngles, frequencies, scale, delay, output, offsets, axes)

  // In radians.
  HL_ROW double angle(const auto& row, int pair) const {
    const double offset = offsets ? row.at(*offsets)[int(axes[pair])] : 0;
    return (row.position() - delay + offset) * frequencies[pair];
  }
  void check() const {
    require(frequencies.size == output.width && output.heads == 2, "each pair needs a frequency");
    require(axes.size == (offsets ? output.width : 0), "each pair needs an axis");
    for (const float axis : std::span(axes.values, axes.size)) {
      require(axis >= 0 && axis < offsets->width, "an axis has no offset");
    }
  }
};

struct Route {
  Slot logits, choices;
  Constants<> bias;
  Scoring scoring;
  bool renormalize;
  float scale;
  int groups, top_k_groups, group_votes;
  HL_RECORD(Route, logits, bias, scoring, renormalize, scale, groups, top_k_groups, group_votes,
            choices)
  void check() const {
    require(choices.width <= logits.width && groups > 0 && groups <= logits.width &&
                bias.is_absent_or_has(logits.width),
            "a misshapen router");
  }
};

struct Copy {
  Slot x, output;
  HL_RECORD(Copy, x, output)
  void check() const { require(same_shape(x, output), "a misshapen copy"); }
};
HL_ROW void run(const auto& row, const Copy& op) {
  row.each(op.x, [&](int head, int column) {
    row.at(op.output, head)[column] = row.at(op.x, head)[column];
  });
}

struct Gather {
  Slot x, output;
  Constants<int32_t> columns;
  HL_RECORD(Gather, x, columns, output)
  void check() const {
    require(columns.size == output.size(), "each value needs a column");
    for (const int column : std::span(columns.values, columns.size)) {
      require(column >= 0 && column < x.width, "a column lies outside its slot");
    }
  }
};
HL_ROW void run(const auto& row, const Gather& op) {
  row.each(op.output, [&](int head, int column) {
    row.at(op.output, head)[column] = row.at(op.x)[op.columns[head * op.output.width + column]];
  });
}

struct ApplyRope {
  Slot x, angles;
  bool interleaved;
  HL_RECORD(ApplyRope, x, angles, interleaved)
  void check() const { require(2 * angles.width <= x.width, "there are more angles than pairs"); }
};
HL_ROW void run(const auto& row, const ApplyRope& op) {
  row.each(op.x.heads, op.angles.width, [&](int head, int pair) {
    float* first = row.at(op.x, head) + (op.interleaved ? 2 * pair : pair);
    float* second = first + (op.interleaved ? 1 : op.angles.width);
    const float x = *first, y = *second;
    const float cosine = row.at(op.angles, 0)[pair], sine = row.at(op.angles, 1)[pair];
    *first = x * cosine - y * sine;
    *second = y * cosine + x * sine;
  });
}

struct Affine {
  Slot x;
  Constants<> scales, shifts;
  HL_RECORD(Affine, x, scales, shifts)
  void check() const {
    for (const int size : {scales.size, shifts.size}) {
      require(size == 1 || size == x.heads || size == x.size(), "a constant does not fit its slot");
    }
  }
};
// Spreads over a slot one value for all, one for each head, or one for each place.
struct Broadcast {
  const float* values;
  int head_step, column_step;

  constexpr Broadcast(const Constants<>& constants, const Slot& x)
      : values(constants.values),
        head_step(constants.size == x.size() ? x.width : constants.size > 1),
        column_step(constants.size == x.size()) {}
  constexpr float at(int head, int column) const {
    return values[head * head_step + column * column_step];
  }
};
HL_ROW void run(const auto& row, const Affine& op) {
  const Broadcast scales(op.scales, op.x), shifts(op.shifts, op.x);
  row.each(op.x, [&](int head, int column) {
    float& value = row.at(op.x, head)[column];
    value = value * scales.at(head, column) + shifts.at(head, column);
  });
}

enum class MathFunction { kSigmoid, kSilu, kSoftplus, kExp, kSignedSqrt, kTanh };
struct Map {
  Slot x;
  MathFunction function;
  HL_RECORD(Map, x, function)
  void check() const {}
};
HL_ROW float apply(MathFunction function, float x) {
  switch (function) {
    case MathFunction::kSigmoid:
      return 1 / (1 + expf(-x));
    case MathFunction::kSilu:
      return x / (1 + expf(-x));
    case MathFunction::kSoftplus:
      return x > 20 ? x : log1pf(expf(x));
    case MathFunction::kExp:
      return expf(x);
    case MathFunction::kTanh:
      return tanhf(x);
    default:
      return copysignf(sqrtf(fabsf(x)), x);
  }
}
HL_ROW void run(const auto& row, const Map& op) {
  row.each(op.x, [&](int head, int column) {
    float& value = row.at(op.x, head)[column];
    value = apply(op.function, value);
  });
}

struct Multiply {
  Slot x, factors;
  HL_RECORD(Multiply, x, factors)
  void check() const {
    require(x.heads == factors.heads && x.width == factors.width, "a misshapen product");
  }
};
HL_ROW void run(const auto& row, const Multiply& op) {
  row.each(op.x, [&](int head, int column) {
    row.at(op.x, head)[column] *= row.at(op.factors, head)[column];
  });
}

struct Clamp {
  Slot x;
  Constants<> low, high;
  HL_RECORD(Clamp, x, low, high)
  void check() const { require(low.size == 1 && high.size == 1, "a bound is one value"); }
};
// Unlike fminf and fmaxf, these comparisons pass NaN on.
HL_ROW void run(const auto& row, const Clamp& op) {
  const float low = *op.low, high = *op.high;
  row.each(op.x, [&](int head, int column) {
    float& value = row.at(op.x, head)[column];
    const float raised = value < low ? low : value;
    value = raised > high ? high : raised;
  });
}

struct Center {
  Slot x;
  HL_RECORD(Center, x)
  void check() const {}
};
HL_ROW void run(const auto& row, const Center& op) {
  row.each_head(op.x.heads, [&](int head, int first, int step, auto reduce) {
    float *x = row.at(op.x, head), sum = 0;
    for (int column = first; column < op.x.width; column += step) sum += x[column];
    const float mean = reduce(sum, Reduction::kSum) / op.x.width;
    for (int column = first; column < op.x.width; column += step) x[column] -= mean;
  });
}

struct ApplyTemperature {
  Slot x;
  Constants<> bases, betas;
  int length;
  HL_RECORD(ApplyTemperature, x, bases, betas, length)
  void check() const {
    require(length > 0, "a temperature needs a length");
    require(bases.size == betas.size && (betas.size == 1 || betas.size == x.heads),
            "a temperature is for all heads, or for each");
  }
};
HL_ROW void run(const auto& row, const ApplyTemperature& op) {
  const float growth = log1pf(float(row.position() / op.length));
  const int step = op.betas.size > 1;
  row.each(op.x, [&](int head, int column) {
    row.at(op.x, head)[column] *= op.bases[head * step] + op.betas[head * step] * growth;
  });
}

struct Dot {
  Slot x, y, output;
  HL_RECORD(Dot, x, y, output)
  void check() const {
    require(same_shape(x, y) && output.heads == x.heads, "a misshapen product");
  }
};
HL_ROW void run(const auto& row, const Dot& op) {
  row.each_head(op.x.heads, [&](int head, int first, int step, auto reduce) {
    const float *x = row.at(op.x, head), *y = row.at(op.y, head);
    float sum = 0;
    for (int column = first; column < op.x.width; column += step) sum += x[column] * y[column];
    sum = reduce(sum, Reduction::kSum);
    if (!first) *row.at(op.output, head) = sum;
  });
}

struct ScoreHeads {
  Slot x, output;
  Constants<> weights, query;
  float epsilon;
  HL_RECORD(ScoreHeads, x, weights, query, epsilon, output)
  void check() const {
    require(weights.size == x.width && query.size == x.width && output.width == x.heads,
            "misshapen scores");
  }
};
HL_ROW void run(const auto& row, const ScoreHeads& op) {
  row.each_head(op.x.heads, [&](int head, int first, int step, auto reduce) {
    const float* x = row.at(op.x, head);
    float sum = 0, squares = 0;
    for (int column = first; column < op.x.width; column += step) {
      sum += x[column] * (op.weights[column] * op.query[column]);
      squares += x[column] * x[column];
    }
    sum = reduce(sum, Reduction::kSum);
    squares = reduce(squares, Reduction::kSum);
    if (!first) row.at(op.output)[head] = sum / sqrtf(squares / op.x.width + op.epsilon);
  });
}

struct MixHeads {
  Slot x, weights, output;
  HL_RECORD(MixHeads, x, weights, output)
  void check() const {
    require(weights.heads == x.heads && weights.width == output.heads && x.width == output.width,
            "a misshapen mix");
  }
};
// A thread meets the same places in each round, so the rounds need no barrier.
HL_ROW void run(const auto& row, const MixHeads& op) {
  for (int to = 0; to < op.output.heads; ++to) {
    float* output = row.at(op.output, to);
    for (int from = 0; from < op.x.heads; ++from) {
      const float *x = row.at(op.x, from), weight = row.at(op.weights, from)[to];
      row.each(1, op.x.width, [&](int, int column) {
        output[column] = (from ? output[column] : 0) + weight * x[column];
      });
    }
  }
}

HL_ROW void divide_by_sum(float* values, int count, int step, float epsilon) {
  float sum = epsilon;
  for (int index = 0; index < count; ++index) sum += values[index * step];
  const float inverse = 1 / sum;
  for (int index = 0; index < count; ++index) values[index * step] *= inverse;
}
HL_ROW void softmax(float* x, int count) {
  float peak = x[0];
  for (int index = 1; index < count; ++index) peak = fmaxf(peak, x[index]);
  for (int index = 0; index < count; ++index) x[index] = expf(x[index] - peak);
  divide_by_sum(x, count, 1, 0);
}

struct Softmax {
  Slot x;
  HL_RECORD(Softmax, x)
  void check() const {}
};
HL_ROW void run(const auto& row, const Softmax& op) {
  row.each(op.x.heads, 1, [&](int head, int) { softmax(row.at(op.x, head), op.x.width); });
}

struct Sinkhorn {
  Slot x;
  int rounds;
  float epsilon;
  HL_RECORD(Sinkhorn, x, rounds, epsilon)
  void check() const { require(x.heads == x.width, "the matrix is not square"); }
};
HL_ROW void run(const auto& row, const Sinkhorn& op) {
  const int size = op.x.width;
  row.each(1, 1, [&](int, int) {
    for (int head = 0; head < size; ++head) {
      float* x = row.at(op.x, head);
      softmax(x, size);
      for (int column = 0; column < size; ++column) x[column] += op.epsilon;
    }
    for (int round = 0; round < op.rounds; ++round) {
      for (int head = 0; round && head < size; ++head) {
        divide_by_sum(row.at(op.x, head), size, 1, op.epsilon);
      }
      for (int column = 0; column < size; ++column) {
        divide_by_sum(row.at(op.x) + column, size, op.x.step, op.epsilon);
      }
    }
  });
}

// In these two, `x` has the choices: experts' numbers, and then their weights.
struct WeighChoices {
  Slot x, scores;
  float scale;
  HL_RECORD(WeighChoices, x, scores, scale)
  void check() const { require(x.heads == 2, "choices are numbers and weights"); }
};
HL_ROW void run(const auto& row, const WeighChoices& op) {
  const float *numbers = row.at(op.x), *scores = row.at(op.scores);
  row.each(1, op.x.width, [&](int, int choice) {
    float total = 1e-20f;
    for (int other = 0; other < op.x.width; ++other) total += scores[int(numbers[other])];
    row.at(op.x, 1)[choice] = scores[int(numbers[choice])] / total * op.scale;
  });
}

struct ScaleChoices {
  Slot x;
  Constants<> scales;  // for each expert
  HL_RECORD(ScaleChoices, x, scales)
  void check() const { require(x.heads == 2 && scales, "each expert needs a scale"); }
};
HL_ROW void run(const auto& row, const ScaleChoices& op) {
  row.each(1, op.x.width, [&](int, int choice) {
    row.at(op.x, 1)[choice] *= op.scales[int(row.at(op.x)[choice])];
  });
}

}  // namespace op
}  // namespace hybridload
