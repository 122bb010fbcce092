// The part of hybridload._native that builds and runs programs.
//
// A program holds bare pointers: its owner in Python keeps the matrices alive.
#include "cpu/program_bindings.h"

#include <memory>
#include <utility>

#include "cpu/function.h"
#include "cpu/host_experts.h"
#include "cpu/ops/shared_rows.h"
#include "operation_bindings.h"
#include "step_range.h"
#include "tensors.h"

namespace hybridload {
namespace {

using ExpertMatrices = std::tuple<Matrix*, Matrix*, Matrix*>;
// For each of gate, up and down: every expert's lora_a and lora_b, or nothing.
using LoraMatrices = std::array<std::vector<std::tuple<Matrix*, Matrix*>>, 3>;

// A program, and the least that a pass must give it.
struct CheckedProgram : Program {
  int64_t stride = 0, logits_width = 0, vocabulary = 0;
  size_t states = 0, last_cut = 0;
  cpu::RoutedExperts unfinished;  // the experts that have been started
  std::vector<std::shared_ptr<void>> constants;

  void use(const Slot& slot) { stride = std::max(stride, slot.end()); }
  void use(const State& state) { states = std::max(states, size_t(state.number) + 1); }

  template <class Element>
  const Element* keep(std::span<const Element> values) {
    const auto copy = std::make_shared<std::vector<Element>>(values.begin(), values.end());
    constants.push_back(copy);
    return copy->data();
  }

  // Returns the number of steps so far. A pass may stop there, so later ones are not fused with
  // them.
  size_t cut() { return last_cut = operations.size(); }

  void add(const auto& op) { append(cpu::kernel_for(op)); }
  void add(const op::FinishExperts&) {
    require(bool(unfinished.mixer), "no experts have been started");
    operations.push_back(std::exchange(unfinished, {}).finish);
  }

  // For an operation that is not in operations.h, with the slots that it uses.
  void append(Operation operation, std::initializer_list<std::optional<Slot>> slots = {}) {
    for (auto slot : slots) admit(*this, slot);
    operations.push_back(std::move(operation));
  }

  void append(cpu::TokenOperation operation) {
    if (operations.size() == last_cut || !operations.back().target<cpu::FusedOperations>())
      operations.push_back(cpu::FusedOperations());
    operations.back().target<cpu::FusedOperations>()->add(std::move(operation));
  }
};

void add_embedding(CheckedProgram& program, const Matrix& table, float scale, Slot output) {
  require(!table.transposed && table.columns == output.width, "a misshapen embedding");
  if (!program.vocabulary || table.rows < program.vocabulary) program.vocabulary = table.rows;
  program.append(cpu::embed(table, scale, output), {output});
}

void add_linear(CheckedProgram& program,
                const std::vector<std::tuple<Matrix*, Slot, std::optional<Slot>>>& parts,
                bool accumulates) {
  std::vector<cpu::Projection> projections;
  for (const auto& [matrix, input, output] : parts) {
    require(input.width == matrix->columns && (!output || output->width == matrix->rows),
            "the matrix does not fit its input or output");
    program.use(input);
    if (output) {
      program.use(*output);
    } else {
      program.logits_width = matrix->rows;
    }
    projections.push_back({*matrix, input, output});
  }
  program.append(cpu::linear(std::move(projections), accumulates));
}

cpu::Expert checked_expert(const ExpertMatrices& matrices, int inputs, int outputs) {
  const auto [gate, up, down] = matrices;
  require(gate->columns == inputs && up->columns == inputs && gate->rows == up->rows &&
              down->columns == up->rows && down->rows == outputs,
          "an expert's matrices do not fit together");
  return {*gate, *up, *down};
}

cpu::Loras checked_loras(const LoraMatrices& given, std::span<const cpu::Expert> experts,
                         Gating gating) {
  cpu::Loras loras;
  const auto& [gate, up, down] = experts[0];
  const Matrix* matrices[] = {&gate, &up, &down};
  for (int kind = gating.has_gate ? cpu::kGate : cpu::kUp; kind <= cpu::kDown; ++kind) {
    require(given[kind].empty() || given[kind].size() == experts.size(),
            "an expert lacks its LoRA");
    for (const auto& [a, b] : given[kind]) {
      loras[kind].by_expert.push_back({*a, *b});
      require(a->type->encoding == Encoding::kFloat && b->type->encoding == Encoding::kFloat &&
                  a->columns == matrices[kind]->columns && a->rows == loras[kind].rank() &&
                  b->columns == a->rows && b->rows == matrices[kind]->rows,
              "a misshapen LoRA");
    }
  }
  return loras;
}

void check_activated(const std::optional<Slot>& activated, const cpu::Expert& expert, int heads) {
  require(!activated || (activated->heads == heads && activated->width == expert.up.rows),
          "the activated values do not fit their slot");
}

void make_experts(CpuExperts* experts, Machine& machine,
                  const std::vector<ExpertMatrices>& matrices, const LoraMatrices& loras,
                  Gating gating, ExpertCache& cache, int number) {
  require(!matrices.empty() && std::ssize(matrices) == cache.expert_layer_size(number),
          "the cache has another number of experts");
  cpu::ExpertLayer expert_layer{
      .experts = {}, .loras = {}, .gating = gating, .cache = &cache, .number = number};
  const int hidden = std::get<0>(matrices[0])->columns;
  for (const ExpertMatrices& each : matrices) {
    expert_layer.experts.push_back(checked_expert(each, hidden, hidden));
  }
  expert_layer.loras = checked_loras(loras, expert_layer.experts, gating);
  new (experts) CpuExperts(machine, std::move(expert_layer));
}

void add_feed_forward(CheckedProgram& program, Slot x, const ExpertMatrices& matrices,
                      const LoraMatrices& loras, Gating gating, Slot output,
                      std::optional<Slot> activated) {
  const cpu::Expert block = checked_expert(matrices, x.width, output.width);
  check_activated(activated, block, 1);
  program.append(cpu::feed_forward(x, block, checked_loras(loras, {&block, 1}, gating), gating,
                                   output, activated, program.unfinished.mixer),
                 {x, output, activated});
}

void start_experts(CheckedProgram& program, Slot x, const CpuExperts& experts, Slot choices,
                   Slot output, std::optional<Slot> activated) {
  require(x.width == experts.expert_layer().experts[0].gate.columns && x.width == output.width,
          "the experts do not fit their input or output");
  require(!program.unfinished.mixer, "other experts have not been finished");
  check_activated(activated, experts.expert_layer().experts[0], choices.width);
  program.unfinished = cpu::routed_experts(x, experts.expert_layer(), choices, output, activated);
  program.append(program.unfinished.start, {x, choices, output, activated});
}

void add_sum_squares(CheckedProgram& program, Slot x, std::optional<Slot> choices,
                     Array<float, 2> sums, Array<int64_t, 1> counts) {
  require(sums.shape(0) == counts.size() && int64_t(sums.shape(1)) == x.width &&
              (!choices || x.heads == 1 || x.heads == choices->width),
          "the sums do not fit their slot");
  program.append(cpu::sum_squares(x, choices, sums.data(), {counts.data(), counts.size()}),
                 {x, choices});
}

void add_ngrams(CheckedProgram& program, const std::vector<Matrix*>& shards,
                std::vector<uint64_t> multipliers, std::vector<uint64_t> sizes,
                std::vector<uint64_t> offsets, std::vector<int32_t> token_map, int pad_id,
                int end_id, State state, Slot output) {
  cpu::Ngrams ngrams{{},     multipliers, sizes, offsets, std::move(token_map),
                     pad_id, end_id,      state, output};
  program.use(state);
  require(!shards.empty() && multipliers.size() > 1 && std::ssize(sizes) == output.heads &&
              offsets.size() == sizes.size() && sizes.size() % (multipliers.size() - 1) == 0 &&
              program.vocabulary,
          "a misshapen table of n-grams");
  for (const Matrix* shard : shards) {
    require(shard->rows == shards[0]->rows && shard->columns == output.width && !shard->transposed,
            "a misshapen shard");
    ngrams.shards.push_back(*shard);
  }
  const uint64_t rows = shards.size() * shards[0]->rows;
  for (int head = 0; head < output.heads; ++head) {
    require(sizes[head] && sizes[head] <= rows && offsets[head] <= rows - sizes[head],
            "a head lies outside the table");
  }
  program.append(cpu::embed_ngrams(std::move(ngrams)), {output});
}

void run(CheckedProgram& program, Machine& machine, Array<float, 2> activations,
         const std::vector<Span>& spans, std::optional<Array<const int32_t, 1>> token_ids,
         const std::vector<Array<uint8_t, 1>>& states, std::optional<Array<const int32_t, 2>> pages,
         std::optional<Array<float, 2>> logits, std::optional<StepRange> steps) {
  const auto [tokens, n_logits] = checked_totals(spans);
  require(int64_t(activations.shape(0)) == tokens &&
              int64_t(activations.shape(1)) >= program.stride && states.size() >= program.states,
          "the buffers do not fit the program");
  if (program.logits_width) {
    require(logits && int64_t(logits->shape(0)) == n_logits &&
                int64_t(logits->shape(1)) == program.logits_width,
            "the logits do not fit the program");
  }
  if (program.vocabulary) {
    require(token_ids && int64_t(token_ids->size()) == tokens, "each token needs an id");
    for (const int32_t id : std::span(token_ids->data(), tokens)) {
      require(id >= 0 && id < program.vocabulary, "a token id is outside the vocabulary");
    }
  }
  std::vector<std::span<uint8_t>> buffers;
  for (const auto& buffer : states) buffers.emplace_back(buffer.data(), buffer.size());
  const WithoutGil unlocked;
  program.run({.machine = machine,
               .activations = activations.data(),
               .stride = int64_t(activations.shape(1)),
               .tokens = tokens,
               .spans = spans,
               .token_ids = token_ids ? token_ids->data() : nullptr,
               .states = buffers,
               .page_tables = page_tables_of(pages),
               .logits = logits ? logits->data() : nullptr},
              steps_in(std::span(program.operations), steps));
}

// The function keeps its program, the matrices that it points into, and the machine alive.
void make_function(Function* function, CheckedProgram& program, nb::handle /*matrices*/,
                   Machine& machine, Slot input, Slot output, std::optional<Slot> choices,
                   int64_t stride, int chunk) {
  for (const Slot& slot : {input, output, choices.value_or(input)}) {
    require(slot.step == slot.width && slot.size() > 0 && slot.end() <= stride,
            "a slot does not fit the function");
  }
  require(stride >= program.stride && input.heads == output.heads && chunk > 0 && !program.states &&
              !program.vocabulary && !program.logits_width,
          "this program cannot be a function");
  new (function) Function{program, machine, input, output, choices, stride, chunk};
}

nb::object call(const Function& function, nb::handle input, nb::handle choices) {
  const auto x = dlpack::borrow(input);
  if (!x || x->width() != function.input.width) return nb::none();
  const int64_t tokens = x->size / function.input.size();
  const auto chosen = function.choices ? dlpack::borrow(choices) : std::nullopt;
  require(x->size == tokens * function.input.size() &&
              (!function.choices || (chosen && chosen->size == tokens * function.choices->size())),
          "the inputs do not fit the function");
  const auto [result, values] = dlpack::allocate(*x, function.output.width);
  {
    const WithoutGil unlocked;
    function(tokens, x->values, chosen ? chosen->values : nullptr, values);
  }
  return result;
}

void bind_function(nb::module_& module) {
  nb::class_<Function>(module, "Function")
      .def("__init__", make_function, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>())
      .def(
          "run", call, "input"_a, "choices"_a = nb::none(),
          "Takes and returns DLPack capsules. The result has the input's shape, but for its "
          "width.\n\n"
          "It is None unless the input is contiguous float32 on the host, and of the right width.");
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<HostExperts>(module, "HostExperts");
  nb::class_<CpuExperts, HostExperts>(module, "Experts")
      .def("__init__", make_experts, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 6>())
      .def(
          "history",
          [](const CpuExperts& experts) {
            const WithoutGil unlocked;
            std::vector<double> history;
            for (const Residency::Usage& each : experts.usage()) history.push_back(each.history);
            return history;
          },
          "How often each expert has been used, with a slow decay.");
  nb::class_<CheckedProgram>(module, "Program")
      .def(nb::init<>())
      .def("add", add_operation<CheckedProgram>)
      .def("embed", add_embedding)
      .def("linear", add_linear, "projections"_a, "accumulates"_a = false)
      .def("sum_squares", add_sum_squares, "x"_a, "choices"_a.none(), "sums"_a.noconvert(),
           "counts"_a.noconvert(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("embed_ngrams", add_ngrams, nb::kw_only(), "shards"_a, "multipliers"_a, "sizes"_a,
           "offsets"_a, "token_map"_a, "pad_id"_a, "end_id"_a, "state"_a, "output"_a)
      .def("feed_forward", add_feed_forward, "x"_a, "matrices"_a, "loras"_a, "gating"_a, "output"_a,
           "activated"_a.none())
      .def("start_experts", start_experts, "x"_a, "experts"_a, "choices"_a, "output"_a,
           "activated"_a.none(), nb::keep_alive<1, 3>())
      .def("run", run, "machine"_a, "activations"_a.noconvert(), "spans"_a, nb::kw_only(),
           "token_ids"_a = nb::none(), "states"_a.noconvert() = nb::list(),
           "page_tables"_a = nb::none(), "logits"_a.noconvert() = nb::none(),
           "steps"_a = nb::none())
      .def("cut", &CheckedProgram::cut);
  bind_function(module);
}

}  // namespace hybridload
