// Linear attention: a short causal convolution, then the gated delta rule.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "cpu/ops/operations.h"
#include "cpu/products.h"

namespace hybridload::ops {
namespace {

constexpr int kChannelRun = 128;

// `history` is [taps - 1, channels], oldest first. The result replaces the input.
void convolve(const Pass& pass, const DeltaNet& net, float* history, int first, int count) {
  const int channels = net.mixed.width,
            past = static_cast<int>(net.convolution.size()) / channels - 1;
  const float* taps = net.convolution.data() + first;
  history += first;
  for (int token = 0; token < pass.tokens; ++token) {
    float* values = pass.at(token, net.mixed) + first;
    float sums[kChannelRun];
    for (int at = 0; at < count; ++at) sums[at] = values[at] * taps[past * channels + at];
    for (int tap = 0; tap < past; ++tap) {
      float* row = history + tap * channels;
      for (int at = 0; at < count; ++at) sums[at] += row[at] * taps[tap * channels + at];
      std::copy_n(tap + 1 < past ? row + channels : values, count, row);
    }
    std::fill_n(values, count, 1.0f);
    pass.kernels().gate(values, sums, count, {Activation::kSilu});
  }
}

// Scales keys to length 1, and queries to 1 / sqrt(width).
void normalize_heads(const Pass& pass, const DeltaNet& net) {
  const float width = static_cast<float>(net.key_width);
  const Values query_weight(net.key_width, 1 / width),
      key_weight(net.key_width, 1 / std::sqrt(width));
  pass.each_token(net.mixed.width, [&](int token) {
    for (int head = 0; head < 2 * net.key_heads; ++head) {
      float* values = pass.at(token, net.mixed) + head * net.key_width;
      const Values& weight = head < net.key_heads ? query_weight : key_weight;
      pass.kernels().normalize(values, weight.data(), net.key_width, 1e-6f / width, values);
    }
  });
}

void run_head(const Pass& pass, const DeltaNet& net, int head, float* state) {
  const int keys = net.key_heads * net.key_width;
  const int key_head = head / (net.output.heads / net.key_heads);
  for (int token = 0; token < pass.tokens; ++token) {
    const float* mixed = pass.at(token, net.mixed);
    const float time = pass.at(token, net.decays)[head] + net.decay_biases[head];
    const float softplus = time > 20 ? time : std::log1p(std::exp(time));
    const DeltaStep step{.query = mixed + key_head * net.key_width,
                         .key = mixed + keys + key_head * net.key_width,
                         .value = mixed + 2 * keys + head * net.output.width,
                         .decay = std::exp(net.decay_scales[head] * softplus),
                         .rate = 1 / (1 + std::exp(-pass.at(token, net.rates)[head])),
                         .key_width = net.key_width,
                         .value_width = net.output.width};
    pass.kernels().delta_rule(step, state, pass.at(token, net.output, head));
  }
}

}  // namespace

// The state is each value head's [key width, value width] matrix, then the convolution's history.
Operation delta_net(DeltaNet net) {
  return [net = std::move(net)](Pass& pass) {
    const int channels = net.mixed.width;
    const size_t head_size = size_t(net.key_width) * net.output.width;
    const size_t floats = net.output.heads * head_size + net.convolution.size() - channels;
    const std::span<uint8_t> memory = pass.state[net.state];
    if (memory.size() < floats * sizeof(float)) throw std::out_of_range("the state is too small");
    float* state = reinterpret_cast<float*>(memory.data());

    pass.machine.pool.run((channels + kChannelRun - 1) / kChannelRun, [&](int from, int to, int) {
      for (int first = from * kChannelRun; first < to * kChannelRun; first += kChannelRun) {
        convolve(pass, net, state + net.output.heads * head_size, first,
                 std::min(kChannelRun, channels - first));
      }
    });
    normalize_heads(pass, net);
    pass.machine.pool.run(net.output.heads, [&](int from, int to, int) {
      for (int head = from; head < to; ++head) run_head(pass, net, head, state + head * head_size);
    });
  };
}

}  // namespace hybridload::ops
