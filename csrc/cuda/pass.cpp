#include "cuda/pass.h"

namespace hybridload::HL_TARGET {

Term Matrices::term(std::optional<Slot> output, bool accumulates) const {
  Product product{};
  product.first = first;
  product.offset = layout.size;
  product.bias = bias;
  product.accumulates = accumulates;
  return {&layout, product, output};
}

Term Weight::term(std::optional<Slot> output) const {
  Term term = matrices ? matrices->term(output) : Term{nullptr, {}, output};
  if (lora) term.lora = &*lora;
  return term;
}

Pass::Pass(Gpu& gpu, const GpuScratch& scratch, std::span<const Span> spans, uint8_t* scratch_start)
    : gpu(gpu),
      scratch(scratch),
      spans(spans),
      totals(checked_totals(spans)),
      layout(scratch.layout(totals.tokens)),
      tokens(totals.tokens),
      runs(spans.size()),
      start_(scratch_start) {}

void Pass::flush() {
  const TokenRows token_rows{activations(), token_table(), scratch.row_floats};
  if (routing_) {
    routing_->first.rows = rows_.in_one_block(token_rows);
    launch_routing(gpu.device, routing_->second, routing_->first);
  } else if (const auto heads = rows_.as_head_steps(scratch.row_floats)) {
    launch_preparing(gpu.device, {token_rows, *heads}, tokens);
  } else {
    const auto residual = rows_.take_residual(scratch.row_floats);
    if (rows_.size()) {
      launch_rows(gpu.device,
                  tokens <= kFewTokens ? rows_.spread(token_rows) : rows_.in_one_block(token_rows),
                  tokens);
    }
    if (residual) launch_normalizing(gpu.device, {token_rows, *residual}, tokens);
  }
  rows_ = {};
  routing_.reset();
}

static bool is_quantized(const Term& term) { return !is_float_type(term.layout->type); }

// Whether a product should round its own inputs. That saves a launch, unless other row operations
// wait for one anyway; and it keeps that work out of a router's last block. A block that several
// tokens share would spend too long on it.
bool Pass::can_round_in_product(const Slot& x, const Slot* choices) const {
  return (!rows_.size() || routing_) && tokens <= (choices ? kFewTokens : 1) &&
         x.width <= kMostRoundedColumns && is_aligned(x, scratch.row_floats);
}

Matmul Pass::product_job(const Slot& x, const Slot* choices) const {
  Matmul job{};
  job.columns = x.width;
  job.tokens = tokens;
  job.per_token = choices ? choices->width : x.heads;
  job.own_inputs = x.heads > 1;
  job.stride = scratch.row_floats;
  job.floats = at(x);
  job.float_step = x.step;
  job.input_scales = scratch_at<float>(layout.input_scales);
  if (choices) {
    job.choices = at(*choices);
    job.tiles = scratch_at<Tile>(layout.tiles);
    job.order = scratch_at<int>(layout.order);
    job.tile_count = scratch.most_tiles(tokens);
  }
  return job;
}

Product Pass::product_of(const Term& term) const {
  Product product = term.product;
  product.rows = term.layout->rows;
  product.scales = term.layout->scales;
  if (term.output) product.output = at(*term.output);
  product.output_stride = term.output ? scratch.row_floats : product.rows;
  product.output_step = term.output ? term.output->step : 0;
  return product;
}

// Terms share a launch as far as their types allow.
void Pass::launch_products(Matmul job, std::vector<Term> terms) {
  flush();
  std::ranges::stable_sort(terms, {}, [](const Term& term) { return term.layout->type; });
  const bool on_tensor_cores = uses_tensor_cores(job.columns);
  std::array<std::string_view, kMostProducts> types;
  for (auto term = terms.begin(); term != terms.end();) {
    const auto joins = [&](std::string_view type) {
      return !job.count || (on_tensor_cores ? type == types[0] : share_a_matvec(type, types[0]));
    };
    for (job.count = 0;
         job.count < kMostProducts && term != terms.end() && joins(term->layout->type); ++term) {
      types[job.count] = term->layout->type;
      job.each[job.count++] = product_of(*term);
    }
    if (on_tensor_cores) {
      launch_matmul(gpu.device, types[0], job);
    } else {
      launch_matvec(gpu.device, std::span(types).first(job.count), job);
    }
  }
}

void Pass::multiply_matrices(const Slot& x, std::vector<Term> terms, const Slot* choices) {
  Matmul job = product_job(x, choices);
  uint8_t* const inputs = scratch_at<uint8_t>(layout.inputs);
  if (uses_tensor_cores(x.width)) {
    row(row::ToHalves{x, scratch_at<uint16_t>(layout.inputs),
                      scratch_at<float>(layout.input_scales),
                      static_cast<int>(round_up(x.width, kInputPadding))});
    job.inputs = inputs;
  } else if (std::ranges::any_of(terms, is_quantized) && !can_round_in_product(x, choices)) {
    row(row::ToBytes{rows_.with_latest_heads(x, 32), inputs});
    job.inputs = inputs;
  }
  launch_products(job, std::move(terms));
}

// Moves the waiting row operations into the router's launch, if they are the norm that gives x, and
// perhaps the sum before that. All its blocks read their operands, so it must write nothing there.
bool Pass::take_norm_into(Routing& job, const Slot& x, const std::vector<Term>& terms) {
  RowBatch rest = rows_;
  const auto steps = rest.take_residual(scratch.row_floats);
  if (routing_ || !steps || rows_.size() != 1 + bool(steps->sum.x.heads) ||
      !is_same(steps->norm.output, x))
    return false;
  for (const Slot& read : {steps->norm.x, steps->sum.y}) {
    const auto is_written = [&](const Term& term) { return overlap(read, *term.output); };
    if (overlap(read, x) || std::ranges::any_of(terms, is_written)) return false;
  }
  job.sum = steps->sum, job.norm = steps->norm;
  rows_ = rest;
  return true;
}

void Pass::multiply_by_router(const Slot& x, const std::vector<Term>& terms) {
  const auto is_plain = [&](const Term& term) {
    return term.layout && !term.lora && !term.layout->scales.offset &&
           is_router_type(term.layout->type) && term.layout->type == terms[0].layout->type;
  };
  if (tokens > kFewTokens || terms.size() > kMostProducts ||
      !std::ranges::all_of(terms, is_plain) || x.heads > 1 || x.width % 8 ||
      x.width > Residual::kMostColumns || !is_aligned(x, scratch.row_floats)) {
    return multiply(x, terms);
  }
  Routing job{};
  job.products = product_job(x, nullptr);
  job.counters = counters();
  for (const Term& term : terms) job.products.each[job.products.count++] = product_of(term);
  if (!take_norm_into(job, x, terms)) flush();
  routing_.emplace(job, terms[0].layout->type);
}

void Pass::multiply_gated(const op::Gate& gate, const Term& term, const Slot* choices) {
  if (term.lora || !is_quantized(term) || !can_round_in_product(gate.x, choices) ||
      !can_round_in_product(gate.gates, choices) || gate.gates.step != gate.x.step) {
    row(gate);
    return multiply(gate.x, {term}, choices);
  }
  Matmul job = product_job(gate.x, choices);
  job.gates = at(gate.gates);
  job.gating = gate.gating;
  job.choices_are_older = true;  // gate and up have used them
  launch_products(job, {term});
}

// The GPU applies every LoRA here: lora_a runs with the matrices, and lora_b adds to their outputs.
void Pass::multiply(const Slot& x, const std::vector<Term>& terms, const Slot* choices) {
  std::vector<Term> of_x = terms;
  std::erase_if(of_x, [](const Term& term) { return !term.layout; });
  for (const Term& term : terms) {
    if (term.lora) of_x.push_back(term.lora->a.term(term.lora->low_rank));
  }
  multiply_matrices(x, std::move(of_x), choices);
  for (const Term& term : terms) {
    if (!term.lora) continue;
    Term gain = term.lora->b.term(term.output, true);
    gain.product.output = term.product.output;
    multiply_matrices(term.lora->low_rank, {gain}, choices);
  }
}

void Pass::sort(const Slot& choices, const ExpertLayer& expert_layer) {
  flush();
  launch_sorting(gpu.device, {.choices = at(choices),
                              .table = expert_layer.table,
                              .tiles = scratch_at<Tile>(layout.tiles),
                              .order = scratch_at<int>(layout.order),
                              .stride = scratch.row_floats,
                              .tokens = tokens,
                              .per_token = choices.width,
                              .experts = expert_layer.count,
                              .tile_count = scratch.most_tiles(tokens)});
}

void Pass::copy_in(const Slot& slot, const float* from, int64_t stride) {
  flush();
  gpu.device.copy_rows(at(slot), 4 * int64_t{scratch.row_floats}, from, 4 * stride, 4 * slot.size(),
                       tokens);
}

void Pass::copy_out(const Slot& slot, float* to, int64_t stride) {
  flush();
  gpu.device.copy_rows(to, 4 * stride, at(slot), 4 * int64_t{scratch.row_floats}, 4 * slot.size(),
                       tokens);
}

}  // namespace hybridload::HL_TARGET
