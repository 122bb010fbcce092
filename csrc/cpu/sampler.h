// Chooses a token from logits.
#pragma once

#include <span>

namespace hybridload {

struct Sampling {
  float temperature;  // 0 takes the likeliest token
  int top_k;          // 0 for no limit
  float top_p;
  float min_p;
};

// Applies the filters in the order above, then draws with `uniform` from [0, 1). Minus infinity
// rules a token out. Returns -1 if a logit is NaN or plus infinity, or if all are ruled out.
int sample(std::span<const float> logits, const Sampling&, double uniform);

}  // namespace hybridload
