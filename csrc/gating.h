// How one value gates another, on every device.
#pragma once

#include <initializer_list>

namespace hybridload {

enum class Activation {
  kSilu,
  kGelu,
  kGeluTanh,
  kClampedSwiglu,
  kSigmoid,
  kClampedSilu,
  kReluSquared,
  kSiluThenClamp,
  kSitu
};

// A feed-forward block's activation function, with its parameters.
struct Gating {
  Activation activation = Activation::kSilu;
  float alpha = 1;  // of kClampedSwiglu; and what kSitu keeps the gate within
  float limit = 0;  // of the clamped ones; and what kSitu keeps the values within
  // Otherwise there is no matrix for the gate, and the result is the activation alone.
  bool has_gate = true;
};

// GELU is x * sigmoid(gelu_logit(x)), for one float or a vector of them. The polynomial is a
// minimax fit that leaves GELU an error under 1e-7, and costs less than erf.
template <class Value>
constexpr Value gelu_logit(Value x, auto multiply_add) {
  const Value square = x * x;
  Value sum = 3.61873124e-9f - Value{};
  for (const float term : {-2.67293942e-7f, 7.94622967e-6f, -1.10555906e-4f, -6.59094492e-5f,
                           7.26678226e-2f, 1.59576899f}) {
    sum = multiply_add(sum, square, term - Value{});
  }
  return sum * x;
}

// How a router turns its logits into scores.
enum class Scoring { kSoftmax, kSigmoid, kAsGiven };

}  // namespace hybridload
