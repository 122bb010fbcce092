// A recorded program, as steps that queue its kernels. For a few tokens they are queued once, into
// a graph. hybridload/program/operations.py says what each operation computes.
#pragma once

#include <map>

#include "cuda/experts.h"
#include "cuda/logit_rows.h"
#include "operations.h"
#include "step_range.h"

namespace hybridload::HL_TARGET {

// A program on one GPU. Each `add` checks what only the GPU limits, and appends a step.
class Program {
 public:
  // Rows of floats that a pass takes or gives, on the host or on the GPU.
  struct Port {
    Slot slot;
    float* values;
    bool logit_rows_only = false;
  };

  // `states` has the memory of each State, for all sequences.
  Program(Gpu&, const GpuScratch&, std::vector<std::span<uint8_t>> states);

  // These throw unless there is room for the slot, or memory for the state.
  const Slot& use(const Slot&) const;
  std::span<uint8_t> use(const State& state) const { return states_.at(state.number); }

  // The operations of operations.h. Those of rows.h go to the kernel as they are.
  void add(const auto& row_operation) { add_row(row_operation); }
  void add(const op::Route&);
  void add(const op::KeepLogitRows&);
  void add(const op::Attend&);
  void add(const op::AttendBidirectional&);
  void add(const op::Select&);
  void add(const op::CompressKeys&);
  void add(const op::SelectBlocks&);
  void add(const op::Convolve&);
  void add(const op::Scan&);
  void add(const op::Pool&);
  void add(const op::FinishExperts&);

  void add_linear(Slot x, std::vector<Weight>, std::vector<Slot> outputs);
  void add_feed_forward(FeedForwardSlots, std::vector<Weight>, Gating);
  void start_experts(const RoutedExperts&);
  void add_logits(Gpu&, Slot x, Weight);

  int vocabulary() const { return scratch_.vocabulary; }
  LogitRows& logits() { return logits_.value(); }

  size_t count_steps() const { return steps_.size(); }

  // Without `logits`, there may be up to kLogitRows of them, which stay on the GPU. With `steps`,
  // it runs just those, for a long prompt whose layer's experts the pool keeps.
  void run(Gpu&, std::span<const Span>, const PageTables&, std::span<const Port> inputs,
           std::span<const Port> outputs, float* logits, std::optional<StepRange> steps = {});

 private:
  struct Linear {
    Slot x;
    std::vector<Weight> weights;
    std::vector<Slot> outputs;
    bool is_router = false;  // which changes only how it is launched
  };
  struct Recording {
    Graph graph;
    std::vector<LayerUse> layer_uses;
    int64_t last_use;  // as `replays_` was then
  };
  // Tokens and spans: all of them, and those with logits.
  using Shape = std::tuple<int, int, int, int, ExpertMode>;

  void add_row(auto operation) {
    steps_.push_back([=](Pass& pass) { pass.row(operation); });
  }
  void add_in_order(auto job, const State&, int64_t state_floats);
  const Slot& use_as_input(const Slot&) const;
  void check_weight(const Weight&, const Slot& x, int rows) const;
  void check_weights(const std::vector<Weight>&, const FeedForwardSlots&, const Gating&) const;
  void check_cache(const KvCache&, const State&);
  void check_scores(int ratio, int most_entries);
  PageTables tables_in(const Pass&) const;
  Attention attention_job(const Slot& queries, const Slot& output) const;
  int describe(Pass&, const PageTables&);
  void queue(Pass&);
  const Recording* recording_of(const Pass&);
  bool compute(Pass&, int number, std::span<const Port> inputs, bool may_wait);
  void compute_again(Pass&, int number, std::span<const Port> inputs);

  const GpuScratch scratch_;
  const std::vector<std::span<uint8_t>> states_;
  uint8_t* const description_;    // of a pass, on the host
  uint8_t* const of_logit_rows_;  // its tokens and runs, once only the rows with logits are kept
  std::optional<LogitRows> logits_;
  PageTables page_tables_;  // their shape
  std::vector<Step> steps_;
  std::span<Step> running_;  // those of the pass in progress
  std::vector<std::function<void(const Span&, const PageTables&)>> span_checks_;
  std::deque<Linear> linears_;
  std::deque<RoutedExperts> experts_;
  const RoutedExperts* first_to_stream_ = nullptr;
  bool has_all_tokens_ = true;  // at the end of the steps so far
  bool has_recurrent_state_ = false;
  bool has_run_ = false;
  std::map<Shape, Recording> recordings_;
  int64_t replays_ = 0;
};

}  // namespace hybridload::HL_TARGET
