// Operations that go through a sequence's tokens in order, with a state of a fixed size.
#include <algorithm>
#include <stdexcept>

#include "cpu/matmul.h"
#include "cpu/ops/cpu_operations.h"

namespace hybridload::cpu {
namespace {

constexpr int kChannelRun = 128;

// A span's rows, as a pass of their own, and its sequence's state.
struct TokenRun {
  Pass pass;
  int position;
  float* state;
};

// Calls body(run, task) for `tasks` independent parts of each span, on all threads.
void each_token_run(const Pass& pass, const State& state, int64_t floats, int tasks,
                    const auto& body) {
  const std::span<uint8_t> memory = pass.states[state.number];
  std::vector<TokenRun> runs;
  pass.each_span([&](const Span& span, int row) {
    if (memory.size() < (span.sequence + 1) * floats * sizeof(float)) {
      throw std::out_of_range("the state is too small");
    }
    Pass own{pass.machine, pass.activations + row * pass.stride, pass.stride, span.tokens};
    own.token_ids = pass.token_ids ? pass.token_ids + row : nullptr;
    runs.push_back(
        {own, span.position, reinterpret_cast<float*>(memory.data()) + span.sequence * floats});
  });
  const int count = static_cast<int>(runs.size());
  pass.machine.pool.run(tasks * count, [&](int from, int to, int) {
    for (int task = from; task < to; ++task) body(runs[task % count], task / count);
  });
}

int runs_of(int channels) { return (channels + kChannelRun - 1) / kChannelRun; }

// `history` is [taps - 1, channels], oldest first.
void convolve(const Pass& pass, const op::Convolve& op, float* history, int first) {
  const int channels = op.x.width, past = op.kernel() - 1;
  const int count = std::min(kChannelRun, channels - first);
  const float* taps = op.taps + first;
  history += first;
  for (int token = 0; token < pass.tokens; ++token) {
    float* values = pass.at(token, op.x) + first;
    float sums[kChannelRun];
    for (int at = 0; at < count; ++at) sums[at] = values[at] * taps[past * channels + at];
    if (op.biases) pass.kernels().axpby(sums, 1, op.biases + first, 1, count);
    for (int tap = 0; tap < past; ++tap) {
      float* row = history + tap * channels;
      for (int at = 0; at < count; ++at) sums[at] += row[at] * taps[tap * channels + at];
      std::copy_n(tap + 1 < past ? row + channels : values, count, row);
    }
    if (op.silu)
      pass.kernels().gate(sums, sums, count, {.activation = Activation::kSilu, .has_gate = false});
    std::copy_n(sums, count, values);
  }
}

void scan_head(const Pass& pass, const op::Scan& op, int head, float* state) {
  const int key_head = head / (op.values.heads / op.keys.heads);
  for (int token = 0; token < pass.tokens; ++token) {
    const ScanStep step{.query = pass.at(token, op.queries, key_head),
                        .key = pass.at(token, op.keys, key_head),
                        .value = pass.at(token, op.values, head),
                        .decays = pass.at(token, op.decays, head),
                        .rate = *pass.at(token, op.rates, head),
                        .key_width = op.keys.width,
                        .value_width = op.values.width,
                        .decays_by_key = op.decays.width > 1,
                        .corrects = op.corrects};
    pass.kernels().scan(step, state, pass.at(token, op.output, head));
  }
}

// `earlier` has the ids before this token, the latest first, each plus 1. A text's start has zeros.
void embed_ngrams_of(const Ngrams& op, int token_id, const float* earlier, const Pass& pass,
                     int token) {
  const int orders = static_cast<int>(op.multipliers.size()) - 1, heads = op.output.heads / orders;
  uint64_t hash = uint64_t(token_id) * op.multipliers[0];
  for (int order = 0; order < orders; ++order) {
    const int id = earlier[order] ? int(earlier[order]) - 1 : op.end_id;
    hash ^= uint64_t(id) * op.multipliers[order + 1];
    for (int head = order * heads; head < (order + 1) * heads; ++head) {
      const int64_t row = op.offsets[head] + hash % op.sizes[head], rows = op.shards[0].rows;
      dequantize_rows(op.shards[row / rows], row % rows, 1, pass.at(token, op.output, head));
    }
  }
}

}  // namespace

Operation kernel_for(const op::Convolve& op) {
  return [op](Pass& pass) {
    each_token_run(pass, op.state, op.state_floats(), runs_of(op.x.width),
                   [&](const TokenRun& own, int run) {
                     convolve(own.pass, op, own.state, run * kChannelRun);
                   });
  };
}

// A sequence's state is a [key, value] matrix for each value head.
Operation kernel_for(const op::Scan& op) {
  return [op](Pass& pass) {
    const int64_t matrix = int64_t{op.keys.width} * op.values.width;
    each_token_run(pass, op.state, op.state_floats(), op.values.heads,
                   [&](const TokenRun& own, int head) {
                     scan_head(own.pass, op, head, own.state + head * matrix);
                   });
  };
}

Operation kernel_for(const op::Pool& op) {
  constexpr int kChannels = 16;  // a cache line
  return [=](Pass& pass) {
    const int width = op.output.width;
    each_token_run(pass, op.state, op.state_floats(), (width + kChannels - 1) / kChannels,
                   [&](const TokenRun& own, int run) {
                     const int end = std::min(width, (run + 1) * kChannels);
                     for (int channel = run * kChannels; channel < end; ++channel) {
                       op.run(own.pass.activations, pass.stride, own.position, own.pass.tokens,
                              own.state, channel);
                     }
                   });
  };
}

Operation embed_ngrams(Ngrams op) {
  return [op = std::move(op)](Pass& pass) {
    const int orders = static_cast<int>(op.multipliers.size()) - 1;
    each_token_run(pass, op.state, orders, 1, [&](const TokenRun& own, int) {
      for (int token = 0; token < own.pass.tokens; ++token) {
        const int id = own.pass.token_ids[token];
        embed_ngrams_of(op, id, own.state, own.pass, token);
        std::shift_right(own.state, own.state + orders, 1);
        own.state[0] = static_cast<float>(id + 1);
        if (id == op.end_id) std::fill_n(own.state, orders, 0.0f);
      }
    });
  };
}

}  // namespace hybridload::cpu
