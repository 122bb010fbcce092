// The operations that a program is made of. hybridload/decoder/ops.py says what each computes.
#pragma once

#include <optional>
#include <vector>

#include "cpu/expert_cache.h"
#include "cpu/program.h"

namespace hybridload::ops {

using Values = std::vector<float>;

// rows.cpp
Operation embed(const Matrix& table, float scale, Slot output);
Operation normalize(Slot input, Values weight, float epsilon, Slot output);
Operation add(Slot target, Slot source, float scale);
Operation gate(Slot target, Slot gates, Activation);
Operation gather(std::vector<int> offsets, Slot output);
Operation angles(std::vector<double> frequencies, float scale, Slot output);
Operation rotate(Slot target, Slot angles, bool interleaved);
Operation keep_wanted();

// linear.cpp
struct Projection {
  Matrix matrix;
  Slot input;
  std::optional<Slot> output;  // none for the result of the pass
};
Operation linear(std::vector<Projection>);

// attention.cpp
struct Attention {
  Slot queries, keys;
  std::optional<Slot> values;  // none where they are the first `output.width` of each key
  Slot output;
  const TypeKernels* type;  // of the cache
  int cache;                // its number in the pass's state
  float scale;
  int window;  // 0 for no limit
  Values sinks;
};
Operation attend(Attention);

// recurrent.cpp
struct DeltaNet {
  Slot mixed;  // queries, keys and values, before the convolution
  Slot rates, decays, output;
  int key_heads, key_width;
  int state;           // its number in the pass's state
  Values convolution;  // [taps, channels]
  Values decay_scales, decay_biases;
};
Operation delta_net(DeltaNet);

// route.cpp
struct Router {
  int chosen;
  bool sigmoid, renormalize;
  float scale;
  int groups, groups_chosen;
  int group_votes;  // a group is ranked by the sum of this many of its best scores: 1 or 2
  Values bias;
};
// `choices` is [2, chosen]: the experts' numbers, then their weights.
Operation route(Slot scores, Router, Slot choices);

// experts.cpp
struct Expert {
  Matrix gate, up, down;
};
struct Routing {
  Slot choices;
  ExpertCache* cache;
  int bank;
};
// Without `routing`, every token takes the first expert: a dense feed-forward block.
Operation mix_experts(Slot input, std::vector<Expert>, Gating, std::optional<Routing>, Slot output);

}  // namespace hybridload::ops
