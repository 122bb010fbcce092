// Operations that go through a sequence's tokens in order, with a state of a fixed size.
#include <algorithm>
#include <stdexcept>

#include "cpu/matmul.h"
#include "cpu/ops/cpu_operations.h"
#include "system.h"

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

// Writes a token's row of the table for each head, and moves `earlier` on. That has the ids before
// the token, the latest first, each plus 1. A text's start has zeros.
void hash_ngrams(const Ngrams& op, int token_id, float* earlier, int64_t* rows) {
  const int orders = static_cast<int>(op.multipliers.size()) - 1, heads = op.output.heads / orders;
  int id = token_id;
  if (token_id < std::ssize(op.token_map)) {
    id = op.token_map[token_id];
  } else if (!op.token_map.empty()) {  // the embedding's padding
    id = op.pad_id;
    std::fill_n(earlier, orders, 0.0f);
  }
  uint64_t hash = uint64_t(id) * op.multipliers[0];
  for (int order = 0; order < orders; ++order) {
    const int before = earlier[order] ? int(earlier[order]) - 1 : op.pad_id;
    hash ^= uint64_t(before) * op.multipliers[order + 1];
    for (int head = order * heads; head < (order + 1) * heads; ++head)
      rows[head] = op.offsets[head] + hash % op.sizes[head];
  }
  std::shift_right(earlier, earlier + orders, 1);
  earlier[0] = static_cast<float>(id + 1);
  if (token_id == op.end_id) std::fill_n(earlier, orders, 0.0f);
}

void ask_for_row(const Matrix& table, int row) {
  const int stored = table.first + row * table.step;
  system::will_need(table.data + stored * table.row_bytes, table.row_bytes);
  if (table.scales.data && table.scales.block_rows == 1)
    system::will_need(table.scales.address(stored, 0), 1);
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

// Such a table is far larger than RAM. All rows of a pass are asked for before any is read, so that
// the disk gets them together, and the system reads none of their neighbours.
Operation embed_ngrams(Ngrams op) {
  return [op = std::move(op), rows = std::vector<int64_t>()](Pass& pass) mutable {
    const int heads = op.output.heads;
    rows.resize(int64_t{pass.tokens} * heads);
    each_token_run(pass, op.state, op.multipliers.size() - 1, 1, [&](const TokenRun& own, int) {
      int64_t* const own_rows = &rows[(own.pass.token_ids - pass.token_ids) * heads];
      for (int token = 0; token < own.pass.tokens; ++token)
        hash_ngrams(op, own.pass.token_ids[token], own.state, own_rows + token * heads);
    });
    const auto each_row = [&, in_shard = op.shards[0].rows](auto body) {
      pass.machine.pool.run(static_cast<int>(rows.size()), [&](int from, int to, int) {
        for (int at = from; at < to; ++at)
          body(op.shards[rows[at] / in_shard], rows[at] % in_shard, at);
      });
    };
    each_row([](const Matrix& shard, int row, int) { ask_for_row(shard, row); });
    each_row([&](const Matrix& shard, int row, int at) {
      dequantize_rows(shard, row, 1, pass.at(at / heads, op.output, at % heads));
    });
  };
}

}  // namespace hybridload::cpu
