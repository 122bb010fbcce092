// Operations that treat each token on its own and hold no large weights.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "cpu/matmul.h"
#include "cpu/ops/cpu_operations.h"

namespace hybridload::cpu {
namespace {

// Makes an operation of body(row, head).
TokenOperation for_each_head(Slot slot, auto body) {
  return {slot.size(), [heads = slot.heads, body](const TokenRow& row) {
            for (int head = 0; head < heads; ++head) body(row, head);
          }};
}

}  // namespace

Operation embed(const Matrix& table, float scale, Slot output) {
  return [=](Pass& pass) {
    pass.each_token(output.size(), [&](int token) {
      float* row = pass.at(token, output);
      dequantize_rows(table, pass.token_ids[token], 1, row);
      for (int column = 0; column < output.width; ++column) row[column] *= scale;
    });
  };
}

TokenOperation kernel_for(const op::RmsNorm& op) {
  return for_each_head(op.x, [=](const TokenRow& row, int head) {
    row.kernels.rms_norm(row.at(op.x, head), op.weights, op.x.width, op.epsilon,
                         row.at(op.output, head));
  });
}

TokenOperation kernel_for(const op::LayerNorm& op) {
  return for_each_head(op.x, [=](const TokenRow& row, int head) {
    row.kernels.layer_norm(row.at(op.x, head), op.weights, op.biases, op.x.width, op.epsilon,
                           row.at(op.output, head));
  });
}

TokenOperation kernel_for(const op::Add& op) {
  return for_each_head(op.x, [=](const TokenRow& row, int head) {
    row.kernels.axpby(row.at(op.x, head), 1, row.at(op.y, head), op.scale, op.x.width);
  });
}

TokenOperation kernel_for(const op::Gate& op) {
  return for_each_head(op.x, [=](const TokenRow& row, int head) {
    float* values = row.at(op.x, head);
    const float* gates = row.at(op.gates, head);
    const int width = op.x.width;
    if (op.gates.width == width) return row.kernels.gate(values, gates, width, op.gating);
    float factor = 1;
    row.kernels.gate(&factor, gates, 1, op.gating);
    for (int column = 0; column < width; ++column) values[column] *= factor;
  });
}

// The angles are computed in double precision, which would be too slow on a GPU.
TokenOperation kernel_for(const op::RopeAngles& op) {
  const auto run = [=](const TokenRow& row) {
    float *cosines = row.at(op.output, 0), *sines = row.at(op.output, 1);
    for (int pair = 0; pair < op.output.width; ++pair) {
      const double angle = op.angle(row, pair);
      cosines[pair] = static_cast<float>(std::cos(angle) * op.scale);
      sines[pair] = static_cast<float>(std::sin(angle) * op.scale);
    }
  };
  return {32 * op.output.size(), run};
}

// Each thread has columns of its own, so the sums do not depend on their number.
Operation sum_squares(Slot x, std::optional<Slot> choices, float* sums, std::span<int64_t> counts) {
  return [=](Pass& pass) {
    const auto each_use = [&](auto body) {
      for (int token = 0; token < pass.tokens; ++token) {
        for (int place = 0; place < (choices ? choices->width : x.heads); ++place) {
          const float row = choices ? pass.at(token, *choices)[place] : place;
          body(row, pass.at(token, x, x.heads > 1 ? place : 0));
        }
      }
    };
    each_use([&](float row, const float*) {
      if (!(row >= 0 && row < counts.size())) throw std::out_of_range("there is no such expert");
      ++counts[static_cast<size_t>(row)];
    });
    pass.machine.pool.run(groups_in(x.width), [&](int first_group, int end_group, int) {
      const int end = std::min(x.width, end_group * kGroup);
      each_use([&](float row, const float* __restrict values) {
        float* __restrict own = sums + static_cast<int64_t>(row) * x.width;
        for (int at = first_group * kGroup; at < end; ++at) own[at] += values[at] * values[at];
      });
    });
  };
}

Operation kernel_for(const op::KeepLogitRows& op) {
  return [=, spans = std::vector<Span>()](Pass& pass) mutable {
    int kept = 0;
    spans.clear();
    pass.each_span([&](const Span& span, int row) {
      for (int token = span.tokens - span.n_logits; token < span.tokens; ++token) {
        std::copy_n(pass.at(row + token, op.x), op.x.width, pass.at(kept++, op.output));
      }
      const int position = span.position + span.tokens - span.n_logits;
      if (span.n_logits) spans.push_back({span.sequence, position, span.n_logits, span.n_logits});
    });
    pass.tokens = kept;
    pass.spans = spans;
  };
}

}  // namespace hybridload::cpu
