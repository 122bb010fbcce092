// The CPU's kernels for a program's operations, each as a function that a pass calls.
// hybridload/program/operations.py says what each computes.
#pragma once

#include <optional>
#include <vector>

#include "cpu/expert_cache.h"
#include "cpu/ops/lora.h"
#include "cpu/ops/token_operations.h"
#include "cpu/program.h"
#include "operations.h"

namespace hybridload::cpu {

// The operations of operations.h. Those whose kernel all devices share are in shared_rows.h.
TokenOperation kernel_for(const op::RmsNorm&);
TokenOperation kernel_for(const op::LayerNorm&);
TokenOperation kernel_for(const op::Add&);
TokenOperation kernel_for(const op::Gate&);
Operation kernel_for(const op::KeepLogitRows&);
TokenOperation kernel_for(const op::RopeAngles&);
Operation kernel_for(const op::Route&);
Operation kernel_for(const op::Attend&);
Operation kernel_for(const op::AttendBidirectional&);
Operation kernel_for(const op::Select&);
Operation kernel_for(const op::CompressKeys&);
Operation kernel_for(const op::SelectBlocks&);
Operation kernel_for(const op::Convolve&);
Operation kernel_for(const op::Scan&);
Operation kernel_for(const op::Pool&);

// The others take matrices as the CPU has them, or exist only here.

Operation embed(const Matrix& table, float scale, Slot output);
// `sums` is [counts, x.width].
Operation sum_squares(Slot x, std::optional<Slot> choices, float* sums, std::span<int64_t> counts);

// One matrix product.
struct Projection {
  Matrix matrix;
  Slot input;
  std::optional<Slot> output;  // none for the logits
};
Operation linear(std::vector<Projection>, bool accumulates);

// An embedding table that is looked up by hashes of the latest token ids.
struct Ngrams {
  std::vector<Matrix> shards;            // of one table, each with as many rows
  std::vector<uint64_t> multipliers;     // for a token and each of those before it
  std::vector<uint64_t> sizes, offsets;  // of each head's rows
  std::vector<int32_t> token_map;  // what is hashed for each token id; empty for the id itself
  int pad_id, end_id;              // see `NgramHash` in hybridload/program/settings.py
  State state;
  Slot output;
};
Operation embed_ngrams(Ngrams);

// The matrices of a feed-forward block, dense or routed.
struct Expert {
  Matrix gate, up, down;  // without a gate, `up` is there twice
};
class ExpertMixer;
// A dense block. It may finish the routed experts that have been started, along with its own work.
Operation feed_forward(Slot input, const Expert&, const Loras&, Gating, Slot output,
                       std::optional<Slot> activated, std::shared_ptr<ExpertMixer> unfinished);

// One layer's routed experts.
struct ExpertLayer {
  std::vector<Expert> experts;
  Loras loras;
  Gating gating;
  ExpertCache* cache;
  int number;  // in the cache

  // The expert's matrices, wherever the cache has put their bytes.
  Expert located(const ExpertCache::Ready&) const;
};
// The two halves of a mix of routed experts. `start` sets the disk reading. Until `finish`, the
// inputs must stay, and the cache is taken.
struct RoutedExperts {
  Operation start, finish;
  std::shared_ptr<ExpertMixer> mixer;
};
RoutedExperts routed_experts(Slot input, const ExpertLayer&, Slot choices, Slot output,
                             std::optional<Slot> activated = {});

}  // namespace hybridload::cpu
