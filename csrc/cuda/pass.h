// Queues one pass on the GPU. It gathers neighbouring row operations into one launch.
#pragma once

#include <functional>

#include "cuda/gpu.h"
#include "cuda/row_batch.h"

namespace hybridload::HL_TARGET {

// How a pass gets at the routed experts.
enum class ExpertMode {
  kResident,  // the GPU has them all
  kExchange,  // a graph, which hands the missing ones to the host as it goes
  kShared,    // the host waits for each layer's routing, or streams its experts ahead
};

struct Lora;

// One product of a launch. Its `output` is set from the slot.
struct Term {
  const GpuLayout* layout;  // null if only the LoRA's share is left to add
  Product product;
  std::optional<Slot> output;  // none for the logits, whose product has its own
  const Lora* lora = nullptr;
};

// One matrix on the GPU, or one for each head or expert.
struct Matrices {
  GpuLayout layout;
  const uint8_t* first;
  const float* bias;

  Term term(std::optional<Slot> output = {}, bool accumulates = false) const;
};

// A LoRA on the GPU. A product gains lora_b times `low_rank`, which is lora_a times its input.
struct Lora {
  Matrices a, b;
  Slot low_rank;
};

// A matrix with its LoRA. The matrix is absent where it is multiplied apart: that of routed experts
// lies in the pool, and one whose columns are out of order takes another input than its LoRA.
struct Weight {
  std::optional<Matrices> matrices;
  std::optional<Lora> lora;

  Term term(std::optional<Slot> output = {}) const;
};

// One run of a program over some tokens, while its kernels are being queued.
class Pass {
 public:
  Pass(Gpu&, const GpuScratch&, std::span<const Span>, uint8_t* scratch_start);

  template <class Element>
  Element* scratch_at(int64_t offset) const {
    return reinterpret_cast<Element*>(start_ + offset);
  }
  float* at(const Slot& slot) const { return activations() + slot.offset; }
  float* activations() const {
    return scratch_at<float>(layout.activations) + int64_t{first_row} * scratch.row_floats;
  }
  const Token* token_table() const { return scratch_at<Token>(layout.tokens) + first_row; }
  const Run* run_table() const { return scratch_at<Run>(layout.runs); }
  int* counters() const { return scratch_at<int>(layout.counters); }

  template <class Operation>
  void row(const Operation& operation) {
    const bool can_follow_router = rows_.size() ? row::is_in<Operation>(row::AfterRoute{})
                                                : std::is_same_v<Operation, op::Route>;
    if (rows_.size() == Rows::kMost || (routing_ && !can_follow_router)) flush();
    rows_.add(operation);
    if constexpr (std::is_same_v<Operation, op::Affine>) rows_.join_gated_mean(scratch.row_floats);
  }
  // Launches the row operations so far. Anything else that is queued must come after this.
  void flush();

  bool uses_tensor_cores(int columns) const {
    return tokens > kFewTokens || columns > kMostMatvecColumns;
  }
  // Multiplies x by each term's matrix, and applies its LoRA. With several heads, each head has its
  // own matrix. With `choices`, they name the matrices, and tensor cores need them sorted first.
  void multiply(const Slot& x, const std::vector<Term>&, const Slot* choices = nullptr);
  // As `multiply`. For a few tokens, it shares a launch with the norm before it and the row
  // operations after it.
  void multiply_by_router(const Slot& x, const std::vector<Term>&);
  // The product that ends a feed-forward block. Its input is `gate.x` after that operation, which
  // may be left undone if the product can do it while it reads.
  void multiply_gated(const op::Gate&, const Term&, const Slot* choices);
  void sort(const Slot& choices, const ExpertLayer&);

  // Between a slot and rows of floats anywhere.
  void copy_in(const Slot&, const float* from, int64_t stride);
  void copy_out(const Slot&, float* to, int64_t stride);

  Gpu& gpu;
  const GpuScratch& scratch;
  const std::span<const Span> spans;
  const Totals totals;
  const GpuScratch::Layout layout;

  int first_row = 0, tokens;  // the rows that steps work on
  int runs;                   // the spans that those belong to
  ExpertMode mode = ExpertMode::kResident;
  std::vector<LayerUse> layer_uses;
  const ExpertLayer* streamed = nullptr;  // whose experts are on their way
  bool cpu_has_share = false;             // of the experts that have been started
  struct {
    int ahead = 0, sent = 0;  // experts to send before the next layer's routing is known; so far
  } sharing;
  float* logits = nullptr;  // on the host; null if they stay on the GPU

 private:
  bool can_round_in_product(const Slot& x, const Slot* choices) const;
  Matmul product_job(const Slot& x, const Slot* choices) const;
  void multiply_matrices(const Slot& x, std::vector<Term>, const Slot* choices);
  Product product_of(const Term&) const;
  bool take_norm_into(Routing&, const Slot& x, const std::vector<Term>&);
  void launch_products(Matmul, std::vector<Term>);

  uint8_t* const start_;
  RowBatch rows_;
  // A router's products that wait for `flush`, and their type. They come before `rows_`.
  std::optional<std::pair<Routing, std::string_view>> routing_;
};

using Step = std::function<void(Pass&)>;

}  // namespace hybridload::HL_TARGET
