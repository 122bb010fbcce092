// Kernels over one row of floats.
#pragma once

#include "cpu/kernels.h"

namespace hybridload::HL_TARGET {

HL_INLINE int least(int a, int b) { return a < b ? a : b; }

// Reads `count` elements, at most a vector's worth, and fills up with zeros.
template <class Element = float>
HL_INLINE Vector<Element> load_some(const void* from, int count) {
  if (count == kLanes) return load<Vector<Element>>(from);
  Vector<Element> values{};
  std::memcpy(&values, from, count * sizeof(Element));
  return values;
}

HL_INLINE void store_some(float* to, Floats values, int count) {
  if (count >= kLanes) return store(to, values);
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

// Sums that are kept in 16 lanes whatever the vectors' width, so that all widths round alike.
class WideSum {
 public:
  // The part for the vector at this offset in a row.
  HL_INLINE Floats& part(int offset) { return parts_[unsigned(offset) / kLanes % kParts]; }
  HL_INLINE float total() {
    for (int half = kParts / 2; half > 0; half /= 2) {
      for (int index = 0; index < half; ++index) parts_[index] += parts_[index + half];
    }
    return sum_of(parts_[0]);
  }

 private:
  static constexpr int kParts = 16 / kLanes;
  Floats parts_[kParts] = {};
};

// Calls body(offset, lanes) for each vector's worth of `count`.
HL_INLINE void each_vector(int64_t count, auto body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
  if (offset < count) body(offset, int(count - offset));
}

// Adding this leaves a float of magnitude below 2^22 rounded, as an integer, in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

// e^x = 2^n e^r with |r| <= ln(2) / 2, where six terms of the series reach float precision.
// Saturates at e^-87 and e^87, and passes NaN on.
HL_INLINE Floats exp(Floats x) {
  x = min(broadcast(87), max(broadcast(-87), x));
  const Floats rounded = fma(x, broadcast(1.44269504f), broadcast(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = fma(n, broadcast(2.12194440e-4f), fma(n, broadcast(-0.693359375f), x));
  Floats series = broadcast(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, broadcast(term));
  }
  return series * as_floats(((Words)rounded + 127) << 23);
}

HL_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

// cap * tanh(x / cap)
HL_INLINE Floats soft_cap(Floats x, float cap) {
  return (sigmoid(x * (2 / cap)) - 0.5f) * (2 * cap);
}

inline void rms_norm(const float* values, const float* weight, int count, float epsilon,
                     float* output) {
  WideSum squares;
  each_vector(count, [&](int at, int lanes) HL_LAMBDA {
    __builtin_prefetch(weight + at);  // a whole model's weights have passed since their last use
    const Floats x = load_some(values + at, lanes);
    squares.part(at) = fma(x, x, squares.part(at));
  });
  const float scale = 1 / __builtin_sqrtf(squares.total() / count + epsilon);
  each_vector(count, [&](int at, int lanes) HL_LAMBDA {
    const Floats x = load_some(values + at, lanes) * scale;
    store_some(output + at, x * load_some(weight + at, lanes), lanes);
  });
}

inline void layer_norm(const float* values, const float* weight, const float* bias, int count,
                       float epsilon, float* output) {
  WideSum sum, squares;
  each_vector(count,
              [&](int at, int lanes) HL_LAMBDA { sum.part(at) += load_some(values + at, lanes); });
  const float mean = sum.total() / count;
  each_vector(count, [&](int at, int lanes) HL_LAMBDA {
    store_some(output + at, load_some(values + at, lanes) - mean, lanes);
    const Floats x = load_some(output + at, lanes);  // with zeros past the end
    squares.part(at) = fma(x, x, squares.part(at));
  });
  const float scale = 1 / __builtin_sqrtf(squares.total() / count + epsilon);
  each_vector(count, [&](int at, int lanes) HL_LAMBDA {
    const Floats x = load_some(output + at, lanes) * scale;
    const Floats shift = bias ? load_some(bias + at, lanes) : Floats{};
    store_some(output + at, fma(x, load_some(weight + at, lanes), shift), lanes);
  });
}

inline void gate(float* values, const float* gates, int count, const Gating& gating) {
  const auto apply = [&, has_gate = gating.has_gate](auto combine) HL_LAMBDA {
    each_vector(count, [&](int at, int lanes) HL_LAMBDA {
      const Floats x = has_gate ? load_some(values + at, lanes) : broadcast(1);
      store_some(values + at, combine(x, load_some(gates + at, lanes)), lanes);
    });
  };
  switch (gating.activation) {
    case Activation::kSilu:
      return apply([](Floats x, Floats g) { return x * g * sigmoid(g); });
    case Activation::kSigmoid:
      return apply([](Floats x, Floats g) { return x * sigmoid(g); });
    case Activation::kGelu:
      return apply([](Floats x, Floats g) {
        return x * g * sigmoid(gelu_logit(g, [](auto... terms) { return fma(terms...); }));
      });
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 = sigmoid(2y), and 1.5957... = 2 sqrt(2 / pi)
      return apply([](Floats x, Floats g) {
        return x * g * sigmoid(1.59576912f * (g + 0.044715f * g * g * g));
      });
    case Activation::kClampedSwiglu:
      return apply([limit = broadcast(gating.limit), alpha = gating.alpha](Floats x, Floats g) {
        g = min(limit, g);
        return (min(limit, max(-limit, x)) + 1.0f) * g * sigmoid(alpha * g);
      });
    case Activation::kClampedSilu:
      return apply([limit = broadcast(gating.limit)](Floats x, Floats g) {
        g = min(limit, g);
        return min(limit, max(-limit, x)) * g * sigmoid(g);
      });
    case Activation::kSiluThenClamp:
      return apply([limit = broadcast(gating.limit)](Floats x, Floats g) {
        return min(limit, max(-limit, x)) * min(limit, g * sigmoid(g));
      });
    case Activation::kSitu:
      return apply([gating](Floats x, Floats g) {
        return soft_cap(x, gating.limit) * soft_cap(g, gating.alpha) * sigmoid(g);
      });
    case Activation::kReluSquared:
      return apply([](Floats x, Floats g) { return x * g * max(Floats{}, g); });
  }
}

inline void axpby(float* target, float keep, const float* source, float scale, int count) {
  each_vector(count, [&](int at, int lanes) HL_LAMBDA {
    const Floats kept = load_some(target + at, lanes) * keep;
    store_some(target + at, fma(load_some(source + at, lanes), broadcast(scale), kept), lanes);
  });
}

// Several vectors of columns go together, so that no sum waits for its own last step.
template <int kVectors>
HL_INLINE void scan_columns(const ScanStep& step, float* state, float* output, int at, int lanes) {
  const auto place = [&](int index, int vector) HL_LAMBDA {
    return state + index * step.value_width + at + vector * kLanes;
  };
  const int decay_step = step.decays_by_key;
  Floats recalled[kVectors] = {}, change[kVectors], result[kVectors] = {};
  for (int index = 0; step.corrects && index < step.key_width; ++index) {
    const Floats key = broadcast(step.key[index] * (decay_step ? step.decays[index] : 1));
    for (int vector = 0; vector < kVectors; ++vector) {
      recalled[vector] = fma(load_some(place(index, vector), lanes), key, recalled[vector]);
    }
  }
  for (int vector = 0; vector < kVectors; ++vector) {
    const Floats value = load_some(step.value + at + vector * kLanes, lanes);
    change[vector] = (value - recalled[vector] * (decay_step ? 1 : step.decays[0])) * step.rate;
  }
  for (int index = 0; index < step.key_width; ++index) {
    const Floats key = broadcast(step.key[index]), query = broadcast(step.query[index]);
    const float decay = step.decays[index * decay_step];
    for (int vector = 0; vector < kVectors; ++vector) {
      const Floats kept = load_some(place(index, vector), lanes) * decay;
      const Floats updated = fma(change[vector], key, kept);
      store_some(place(index, vector), updated, lanes);
      result[vector] = fma(updated, query, result[vector]);
    }
  }
  for (int vector = 0; vector < kVectors; ++vector) {
    store_some(output + at + vector * kLanes, result[vector], lanes);
  }
}

inline void scan(const ScanStep& given, float* state, float* output) {
  const ScanStep step = given;  // which the compiler knows that no store can change
  int done = 0;
  for (; done + 4 * kLanes <= step.value_width; done += 4 * kLanes) {
    scan_columns<4>(step, state, output, done, kLanes);
  }
  each_vector(step.value_width - done, [&](int at, int lanes) HL_LAMBDA {
    scan_columns<1>(step, state, output, done + at, lanes);
  });
}

}  // namespace hybridload::HL_TARGET
