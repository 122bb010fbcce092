#include "cuda/program.h"

#include <bit>
#include <climits>
#include <numbers>
#include <tuple>
#include <utility>

#include "kv_page.h"

namespace hybridload::HL_TARGET {

Program::Program(Gpu& gpu, const GpuScratch& scratch, std::vector<std::span<uint8_t>> states)
    : scratch_(scratch),
      states_(std::move(states)),
      description_(gpu.memory.on_host(scratch.layout(gpu.most_tokens).activations)),
      of_logit_rows_(gpu.memory.on_host(scratch.layout(gpu.most_tokens).pages)) {}

const Slot& Program::use(const Slot& slot) const {
  require(slot.offset >= 0 && slot.end() <= scratch_.row_floats,
          "a slot lies outside the activations");
  return slot;
}

const Slot& Program::use_as_input(const Slot& slot) const {
  require(slot.heads <= scratch_.input_heads &&
              slot.heads * round_up(slot.width, kInputPadding) <= scratch_.input_values,
          "there is no room for an input");
  return use(slot);
}

void Program::check_weight(const Weight& weight, const Slot& x, int rows) const {
  const auto& [matrices, lora] = weight;
  require(!matrices || (matrices->layout.columns == x.width && matrices->layout.rows == rows),
          "the matrix does not fit its input or output");
  if (!lora) return;
  const GpuLayout &a = lora->a.layout, &b = lora->b.layout;
  require(is_float_type(a.type) && is_float_type(b.type) && a.columns == x.width &&
              a.rows == use_as_input(lora->low_rank).width && b.columns == a.rows && b.rows == rows,
          "a misshapen LoRA");
}

void Program::check_weights(const std::vector<Weight>& weights, const FeedForwardSlots& slots,
                            const Gating& gating) const {
  require(weights.size() == 2u + gating.has_gate, "a feed-forward block lacks a matrix");
  require(same_shape(use(slots.gates), use_as_input(slots.ups)), "the gates do not fit");
  for (size_t index = 0; index + 1 < weights.size(); ++index)
    check_weight(weights[index], use_as_input(slots.x), slots.ups.width);
  check_weight(weights.back(), slots.ups, use(slots.results).width);
}

void Program::add_linear(Slot x, std::vector<Weight> weights, std::vector<Slot> outputs) {
  require(weights.size() == outputs.size(), "each matrix needs an output");
  for (size_t index = 0; index < outputs.size(); ++index) {
    require(use(outputs[index]).heads == x.heads, "each head needs an output");
    check_weight(weights[index], x, outputs[index].width);
  }
  const Linear& linear = linears_.emplace_back(Linear{use_as_input(x), weights, outputs});
  steps_.push_back([&linear](Pass& pass) {
    std::vector<Term> terms;
    for (size_t index = 0; index < linear.outputs.size(); ++index)
      terms.push_back(linear.weights[index].term(linear.outputs[index]));
    if (linear.is_router) return pass.multiply_by_router(linear.x, terms);
    pass.multiply(linear.x, terms);
  });
}

void Program::add(const op::Route& op) {
  require(
      op.logits.width <= kMostExperts && op.choices.width <= kMostTopK && op.groups <= kMostGroups,
      "the router is too large for the GPU");
  if (!linears_.empty()) linears_.back().is_router = true;
  add_row(op);
}

namespace {

KvCache cache_for(const Slot& slot, std::span<uint8_t> memory, const State& state) {
  KvCache cache{memory.data(),  0, {}, state.ring, slot.heads, int(round_up(slot.width, 32)),
                state.quantized};
  cache.ratio_bits = std::countr_zero(unsigned(state.ratio));
  cache.page_bytes = kv_half_page_bytes(slot.heads, slot.width, state.ratio, state.quantized);
  return cache;
}

// A page has the keys and then the values. Without those, the keys stand in.
std::pair<KvCache, KvCache> caches_for(const Slot& keys, const std::optional<Slot>& values,
                                       std::span<uint8_t> memory, const State& state) {
  KvCache first = cache_for(keys, memory, state);
  if (!values) return {first, first};
  KvCache second = cache_for(*values, memory, state);
  second.first_page += first.page_bytes;
  first.page_bytes = second.page_bytes += first.page_bytes;
  return {first, second};
}

int spans_with_logits(const Pass& pass) {
  return std::ranges::count_if(pass.spans, &Span::n_logits);
}

// The room that each of the pass's tokens gets for its scores, of the `most` that any can need. A
// graph must serve every position.
int room_for_scores(const Pass& pass, int ratio, int most) {
  if (pass.tokens <= kFewTokens) return most;
  int end = 0;
  for (const Span& span : pass.spans) end = std::max(end, span.position + span.tokens);
  return end / ratio + 1;
}

// Calls body() for each few rows of the pass, whose scores the scratch space holds at once. Those
// of `denser` tokens fit where there is room for one's most.
void in_rounds(Pass& pass, int denser, auto body) {
  pass.flush();
  const int tokens = pass.tokens, at_once = kIndexTokens * denser;
  for (pass.first_row = 0; pass.first_row < tokens; pass.first_row += at_once) {
    pass.tokens = std::min(at_once, tokens - pass.first_row);
    body();
    if (tokens > at_once) pass.flush();
  }
  pass.first_row = 0;
  pass.tokens = tokens;
}

// Points the job at the pass's tables, and launches the rounding of its queries and whatever else
// waits.
void prepare_attention(Pass& pass, Attention& job, const Slot& queries, float scale) {
  uint16_t* const halves = pass.scratch_at<uint16_t>(pass.layout.inputs);
  job.queries = halves;
  job.tokens = pass.token_table();
  job.runs = pass.run_table();
  job.partials = pass.scratch_at<float>(pass.layout.partials);
  job.splits = pass.scratch.partial_rows(pass.tokens) / pass.tokens;
  job.counters = pass.counters();
  job.activations = pass.activations();
  pass.row(row::ToQueries{queries, scale * std::numbers::log2e_v<float>, halves, job.keys.width});
  pass.flush();
}

}  // namespace

void Program::check_cache(const KvCache& cache, const State& state) {
  const int64_t pages = use(state).size() / cache.page_bytes;
  span_checks_.push_back([=](const Span& span, const PageTables& tables) {
    check_pages(span, tables, state.ring, state.window, pages);
  });
}

void Program::check_scores(int ratio, int most_entries) {
  span_checks_.push_back([=](const Span& span, const PageTables&) {
    require((span.position + span.tokens) / ratio < most_entries,
            "there is no room for the scores");
  });
}

PageTables Program::tables_in(const Pass& pass) const {
  return {pass.scratch_at<int32_t>(pass.layout.pages), page_tables_.sequences, page_tables_.width};
}

// What every kind of attention has, before a pass is known.
Attention Program::attention_job(const Slot& queries, const Slot& output) const {
  Attention job{};
  job.stride = scratch_.row_floats;
  job.heads = use_as_input(queries).heads;
  job.value_width = round_up(output.width, 16);
  job.dense_until = INT_MAX;
  job.output = output;
  require(job.heads * gpu_partial_floats(job.value_width) <= scratch_.partial_floats,
          "there is no room for attention's results");
  return job;
}

void Program::add(const op::Attend& op) {
  Attention job = attention_job(op.queries, op.output);
  std::tie(job.keys, job.values) = caches_for(op.keys, op.values, use(op.state), op.state);
  if (op.gathers() || op.rule) job.dense_until = op.dense_until();
  if (op.rule) {
    job.block_bits = std::countr_zero(unsigned(op.block()));
    job.selection_step = op.selection->step;
  }
  job.window = op.state.window;
  job.sinks = op.sinks;
  job.earlier_totals = op.earlier_totals.value_or(Slot{});
  job.totals = op.totals.value_or(Slot{});
  check_cache(job.keys, op.state);
  steps_.push_back([this, op, job](Pass& pass) mutable {
    job.keys.page_tables = job.values.page_tables = tables_in(pass);
    job.selections = op.selection ? pass.at(*op.selection) : nullptr;
    job.ahead = op.ahead ? pass.at(*op.ahead) : nullptr;
    if (op.stores) pass.row(row::ToCache{op.keys, job.keys});
    if (op.stores && op.values) pass.row(row::ToCache{*op.values, job.values});
    prepare_attention(pass, job, op.queries, op.scale);
    if (job.dense_until > 0) launch_attention(pass.gpu.device, job, pass.tokens, pass.runs);
    if (job.dense_until / kPage < page_tables_.width) {
      launch_gathered_attention(pass.gpu.device, job, pass.tokens);
    }
  });
}

// The keys and the values follow the queries in the scratch space.
void Program::add(const op::AttendBidirectional& op) {
  Attention job = attention_job(op.queries, op.output);
  const int key_width = round_up(op.keys.width, 32), value_width = round_up(op.values.width, 32);
  require((job.heads + op.keys.heads) * key_width + op.keys.heads * value_width <=
              scratch_.input_values,
          "there is no room for the keys and values");
  steps_.push_back([=](Pass& pass) mutable {
    uint16_t* next = pass.scratch_at<uint16_t>(pass.layout.inputs) +
                     int64_t{pass.tokens} * job.heads * key_width;
    const auto pack = [&](const Slot& x, int width) {
      uint16_t* const halves = std::exchange(next, next + int64_t{pass.tokens} * x.heads * width);
      pass.row(row::ToQueries{x, 1, halves, width});
      return KvCache{reinterpret_cast<uint8_t*>(halves),
                     2 * x.heads * width,
                     {},
                     0,
                     x.heads,
                     width,
                     false,
                     true};
    };
    job.keys = pack(op.keys, key_width);
    job.values = pack(op.values, value_width);
    prepare_attention(pass, job, op.queries, op.scale);
    // A graph must serve any spans. Otherwise the grid needs room only for the longest.
    const int longest = pass.tokens <= kFewTokens
                            ? pass.tokens
                            : std::ranges::max(pass.spans, {}, &Span::tokens).tokens;
    const int at_once = 65535 / op.keys.heads;  // a grid is no higher
    for (int left = pass.spans.size(); left > 0; left -= at_once, job.runs += at_once) {
      const int runs = std::min(left, at_once);
      launch_attention(pass.gpu.device, job, longest + runs - 1, runs);
    }
  });
}

void Program::add(const op::Select& op) {
  Indexing job{};
  job.keys = cache_for(op.keys, use(op.state), op.state);
  job.heads = use_as_input(op.queries).heads;
  job.stride = scratch_.row_floats;
  job.selection = op.entries();
  check_cache(job.keys, op.state);
  check_scores(op.state.ratio, scratch_.index_entries);
  steps_.push_back([this, op, job](Pass& pass) mutable {
    uint16_t* queries = pass.scratch_at<uint16_t>(pass.layout.inputs);
    job.keys.page_tables = tables_in(pass);
    job.scores = pass.scratch_at<float>(pass.layout.scores);
    pass.row(row::ToCache{op.keys, job.keys});
    pass.row(row::ToQueries{op.queries, 1, queries, job.keys.width});
    job.most_entries = room_for_scores(pass, op.state.ratio, scratch_.index_entries);
    in_rounds(pass, scratch_.index_entries / job.most_entries, [&] {
      job.queries = queries + int64_t{pass.first_row} * job.heads * job.keys.width;
      job.tokens = pass.token_table();
      job.weights = op.weights ? pass.at(*op.weights) : nullptr;
      launch_indexing(pass.gpu.device, job, pass.tokens);
      pass.row(row::Select{job.selection, op.blocks(), job.scores, job.most_entries});
    });
  });
}

void Program::add(const op::CompressKeys& op) {
  KvCache keys = caches_for(op.keys, op.values, use(op.state), op.state).first;
  check_cache(keys, op.state);
  steps_.push_back([this, op, keys](Pass& pass) mutable {
    keys.page_tables = tables_in(pass);
    pass.row(row::ToCache{op.keys, keys});
    if (pass.tokens > 1) pass.flush();  // rows read each other's keys
    pass.row(row::CompressKeys{keys, op.output, op.rule.kernel, op.rule.stride});
  });
}

void Program::add(const op::SelectBlocks& op) {
  BlockIndexing job{};
  job.keys = cache_for(op.keys, use(op.state), op.state);
  job.heads = use_as_input(op.queries).heads;
  job.stride = scratch_.row_floats;
  job.selection_step = op.selection.step;
  job.rule = op.rule;
  const int most_entries = scratch_.index_entries / (job.keys.heads * job.rows());
  check_cache(job.keys, op.state);
  check_scores(job.rule.stride, most_entries);
  steps_.push_back([this, op, job, most_entries](Pass& pass) mutable {
    uint16_t* queries = pass.scratch_at<uint16_t>(pass.layout.inputs);
    job.keys.page_tables = tables_in(pass);
    job.scores = pass.scratch_at<float>(pass.layout.scores);
    pass.row(row::ToCache{op.keys, job.keys});
    if (job.rule.dense_until / kPage >= page_tables_.width) return;
    pass.row(row::ToQueries{op.queries, op.scale, queries, job.keys.width});
    job.most_entries = room_for_scores(pass, job.rule.stride, most_entries);
    in_rounds(pass, most_entries / job.most_entries, [&] {
      job.queries = queries + int64_t{pass.first_row} * job.heads * job.keys.width;
      job.tokens = pass.token_table();
      job.selections = pass.at(op.selection);
      launch_block_indexing(pass.gpu.device, job, pass.tokens);
    });
  });
}

// Fills in the job's `sequences`, each of which has that many floats of the state.
void Program::add_in_order(auto job, const State& state, int64_t state_floats) {
  const std::span<uint8_t> memory = use(state);
  span_checks_.push_back([=](const Span& span, const PageTables&) {
    require((span.sequence + 1) * state_floats <= std::ssize(memory) / 4,
            "there is no such sequence");
  });
  has_recurrent_state_ = true;
  steps_.push_back([=](Pass& pass) mutable {
    job.sequences = {pass.activations(),
                     pass.scratch.row_floats,
                     pass.token_table(),
                     pass.run_table(),
                     pass.runs,
                     pass.tokens,
                     reinterpret_cast<float*>(memory.data()),
                     state_floats};
    pass.flush();
    launch_in_order(pass.gpu.device, job);
  });
}

void Program::add(const op::Convolve& op) {
  require(op.kernel() <= kMostConvKernel, "the convolution is too long for the GPU");
  add_in_order(Convolution{{}, op.x, op.kernel(), op.taps, op.biases, op.silu}, op.state,
               op.state_floats());
}

void Program::add(const op::Scan& op) {
  require(op.keys.width <= kMostDeltaKey, "the keys are too wide for the GPU");
  const Scan job{{}, op.queries, op.keys, op.values, op.decays, op.rates, op.output, op.corrects};
  add_in_order(job, op.state, op.state_floats());
}

void Program::add(const op::Pool& op) {
  add_in_order(Pooling{{}, op}, op.state, op.state_floats());
}

void Program::add_feed_forward(FeedForwardSlots slots, std::vector<Weight> weights, Gating gating) {
  check_weights(weights, slots, gating);
  require(std::ranges::all_of(weights, [](const Weight& each) { return bool(each.matrices); }),
          "a feed-forward block lacks a matrix");
  steps_.push_back([=](Pass& pass) {
    std::vector<Term> terms;
    for (const Weight& each : weights) terms.push_back(each.term());
    feed_forward(pass, slots, std::move(terms), gating);
  });
}

void Program::start_experts(const RoutedExperts& given) {
  const auto& [x, gates, ups, results] = given.slots;
  const ExpertLayer& layer = *given.expert_layer;
  check_weights(given.weights, given.slots, given.gating);
  require(x.width == layer.hidden && results.width == layer.hidden &&
              use(given.output).width == layer.hidden &&
              (!layer.can_move() || (layer.layouts[0].rows == gates.width &&
                                     layer.layouts.size() == given.weights.size())) &&
              layer.count <= scratch_.experts &&
              use(given.choices).width <= std::min(scratch_.top_k, kMostTopK),
          "the experts do not fit their slots");
  RoutedExperts* before = experts_.empty() ? nullptr : &experts_.back();
  RoutedExperts& experts = experts_.emplace_back(given);
  experts.step = steps_.size();
  if (has_all_tokens_) (before ? before->next : first_to_stream_) = &experts;
  steps_.push_back([&experts](Pass& pass) { experts.start(pass); });
}

void Program::add(const op::FinishExperts&) {
  require(!experts_.empty(), "no experts have been started");
  steps_.push_back([&experts = experts_.back()](Pass& pass) { experts.finish(pass); });
}

void Program::add(const op::KeepLogitRows& op) {
  has_all_tokens_ = false;
  steps_.push_back([this, op](Pass& pass) {
    if (pass.totals.n_logits == pass.tokens) return pass.row(op);
    pass.flush();  // rows read each other
    pass.tokens = pass.totals.n_logits;
    pass.runs = spans_with_logits(pass);
    if (!pass.tokens) return;
    pass.row(op);
    pass.flush();
    const int64_t tables = pass.layout.tokens;
    pass.gpu.device.copy(pass.scratch_at<uint8_t>(tables), of_logit_rows_ + tables,
                         pass.layout.pages - tables, kCompute);
  });
}

// Computes logits a few rows at a time. The last ones are left in `logits_` for `run`.
void Program::add_logits(Gpu& gpu, Slot x, Weight head) {
  require(head.matrices && !has_all_tokens_, "the head needs a matrix, and only rows with logits");
  check_weight(head, use_as_input(x), vocabulary());
  logits_.emplace(gpu, vocabulary());
  steps_.push_back([=, this](Pass& pass) {
    const int rows = pass.tokens;
    for (int first = 0; first < rows; first += kLogitRows) {
      if (rows > kLogitRows) pass.flush();
      pass.first_row = first;
      pass.tokens = std::min(kLogitRows, rows - first);
      Term term = head.term();
      term.product.output = logits_->on_gpu();
      pass.multiply(x, {term});
      if (first + kLogitRows >= rows) break;
      logits_->copy_out(pass.gpu.device, 0, kLogitRows,
                        pass.logits + int64_t{first} * vocabulary());
    }
  });
}

// Writes down what the kernels must know of the pass, and returns its number.
int Program::describe(Pass& pass, const PageTables& tables) {
  auto* tokens = reinterpret_cast<Token*>(description_ + pass.layout.tokens);
  auto* runs = reinterpret_cast<Run*>(description_ + pass.layout.runs);
  auto* kept_tokens = reinterpret_cast<Token*>(of_logit_rows_ + pass.layout.tokens);
  auto* kept_runs = reinterpret_cast<Run*>(of_logit_rows_ + pass.layout.runs);
  const int number = pass.gpu.next_pass();
  int row = 0, kept = 0;
  for (const Span& span : pass.spans) {
    *runs++ = {row, span.tokens};
    if (span.n_logits) *kept_runs++ = {kept, span.n_logits};
    for (int token = 0; token < span.tokens; ++token, ++row) {
      tokens[row] = {span.position + token, span.sequence, number, row};
      if (token < span.tokens - span.n_logits) continue;
      kept_tokens[kept] = tokens[row];
      tokens[kept++].logit_row = row;
    }
  }
  std::copy_n(tables.pages, scratch_.page_entries,
              reinterpret_cast<int32_t*>(description_ + pass.layout.pages));
  return number;
}

void Program::queue(Pass& pass) {
  pass.gpu.device.copy(pass.scratch_at<uint8_t>(0), description_, pass.layout.activations,
                       kCompute);
  if (pass.mode == ExpertMode::kShared && first_to_stream_)
    first_to_stream_->stream_ahead(pass, nullptr);
  for (const Step& step : running_) {
    if (pass.tokens) step(pass);
  }
  pass.flush();
  pass.gpu.pool->fetch_uses(pass.layer_uses);
}

// The CUDA graph for passes of this shape, recorded on first use. Null if that is impossible.
const Program::Recording* Program::recording_of(const Pass& like) {
  constexpr size_t kMostGraphs = 32;  // each takes megabytes of the margin that the plan leaves
  Gpu& gpu = like.gpu;
  const Shape shape{like.tokens, like.runs, like.totals.n_logits, spans_with_logits(like),
                    like.mode};
  if (const auto found = recordings_.find(shape); found != recordings_.end()) {
    found->second.last_use = ++replays_;
    return &found->second;
  }
  if (!gpu.records_graphs) return nullptr;
  if (recordings_.size() == kMostGraphs) {
    const auto last_use = [](const auto& each) { return each.second.last_use; };
    const auto stalest = std::ranges::min_element(recordings_, {}, last_use);
    gpu.device.discard(recordings_.extract(stalest).mapped().graph);
  }
  try {
    Pass pass = like;
    gpu.device.begin_graph();
    queue(pass);
    const Graph graph = gpu.device.end_graph();
    return &(recordings_[shape] = {graph, pass.layer_uses, ++replays_});
  } catch (const GpuError& error) {
    gpu.device.cancel_graph();
    gpu.records_graphs = false;
    gpu.warnings.push_back("CUDA graphs cannot be recorded, so decoding is slower (" +
                           std::string(error.what()) + ").");
    return nullptr;
  } catch (...) {  // a thread that is still recording may not allocate or free, on any GPU
    gpu.device.cancel_graph();
    throw;
  }
}

// Runs a pass to its end, as a graph if it can. Returns false if the GPU stopped waiting for the
// host. Only a graph may have an exchange: a full queue of launches would block the host while the
// GPU waits for it.
bool Program::compute(Pass& pass, int number, std::span<const Port> inputs, bool may_wait) {
  Gpu& gpu = pass.gpu;
  const auto is_resident = [&](const RoutedExperts& each) {
    const Step* step = &steps_[each.step];
    const bool runs = step >= running_.data() && step < running_.data() + running_.size();
    return !runs || gpu.pool->holds_all(*each.expert_layer);
  };
  if (!std::ranges::all_of(experts_, is_resident)) pass.mode = ExpertMode::kExchange;
  const bool may_replay = pass.tokens <= kFewTokens && running_.size() == steps_.size() &&
                          gpu.memory.is_pinned() &&
                          (may_wait || pass.mode == ExpertMode::kResident);
  const Recording* recording = may_replay ? recording_of(pass) : nullptr;
  if (!recording && pass.mode == ExpertMode::kExchange) pass.mode = ExpertMode::kShared;
  if (pass.mode == ExpertMode::kExchange) gpu.pool->prepare_exchange(recording->layer_uses);
  gpu.pool->update_tables(pass.mode == ExpertMode::kShared);
  for (const Port& input : inputs) pass.copy_in(input.slot, input.values, input.slot.size());
  if (recording) {
    pass.layer_uses = recording->layer_uses;
    const auto no_freeing = gpu.device.replay(recording->graph);
    if (pass.mode == ExpertMode::kExchange) return serve(gpu, pass.layer_uses, number);
  } else {
    queue(pass);
    gpu.pool->send_share(pass.layer_uses);
  }
  finish(gpu.device, kCompute);
  return true;
}

// Repeats a pass for which the host was late, as when the process was suspended. That overwrites
// the first run's entries in the KV cache, but a recurrent state has already moved on.
void Program::compute_again(Pass& pass, int number, std::span<const Port> inputs) {
  Gpu& gpu = pass.gpu;
  if (++gpu.late_answers == 2) {
    gpu.may_wait_for_host = false;
    gpu.warnings.push_back(
        "The CPU's experts were too late for the GPU twice, so it no longer runs ahead of the CPU, "
        "and decoding is slower.");
  }
  if (has_recurrent_state_) throw Interrupted("it waited too long for the CPU's experts");
  pass.layer_uses.clear();
  compute(pass, number, inputs, false);
}

void Program::run(Gpu& gpu, std::span<const Span> spans, const PageTables& tables,
                  std::span<const Port> inputs, std::span<const Port> outputs, float* logits,
                  std::optional<StepRange> steps) {
  running_ = steps_in(std::span(steps_), steps);
  const auto [tokens, n_logits] = checked_totals(spans);
  require(tokens > 0 && tokens <= gpu.most_tokens &&
              tables.sequences * tables.width == scratch_.page_entries &&
              (!has_run_ || tables.width == page_tables_.width),
          "the pass does not fit the program");
  for (const Span& span : spans) {
    for (const auto& check : span_checks_) check(span, tables);
  }
  if (!std::exchange(has_run_, true)) finish(gpu.device, kCopy);  // of its weights
  page_tables_ = {nullptr, tables.sequences, tables.width};

  Pass pass(gpu, scratch_, spans, gpu.pool->begin_pass(scratch_.layout(tokens).size));
  pass.logits = logits;
  try {
    const int number = describe(pass, tables);
    if (!compute(pass, number, inputs, gpu.may_wait_for_host)) compute_again(pass, number, inputs);
  } catch (const Lost&) {
    throw;
  } catch (...) {  // such as a failed read; the next pass must find nothing under way
    finish(gpu.device, kCompute);
    finish(gpu.device, kCopy);
    throw;
  }
  pass.first_row = 0;
  for (const Port& output : outputs) {
    pass.tokens = output.logit_rows_only ? n_logits : tokens;
    if (pass.tokens) pass.copy_out(output.slot, output.values, output.slot.size());
  }
  if (!outputs.empty()) finish(gpu.device, kCompute);
  gpu.pool->end_pass(pass.layer_uses);
  if (logits_ && logits && n_logits) {
    const int first = (n_logits - 1) / kLogitRows * kLogitRows;
    logits_->copy_out(gpu.device, 0, n_logits - first, logits + int64_t{first} * vocabulary());
  }
}

}  // namespace hybridload::HL_TARGET
