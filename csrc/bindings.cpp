// The Python module hybridload._native, described in hybridload/_native.pyi.
//
// Sizes that come from files are checked here once more, so that no kernel reads outside a buffer.
// A Program holds bare pointers: its owner in Python keeps the matrices alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <cstring>
#include <stdexcept>

#include "cpu/dispatch.h"
#include "cpu/function.h"
#include "cpu/ops/operations.h"
#include "cpu/products.h"
#include "cpu/sampler.h"
#include "gguf_strings.h"
#include "tensors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace hybridload {
namespace {

template <class Element, int kRank>
using Array = nb::ndarray<Element, nb::ndim<kRank>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<const uint8_t, 1>;
using ops::Values;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

struct OwnedMatrix : Matrix {
  Bytes stored, stored_scales;
  Array<const float, 1> stored_bias;
  int64_t stored_rows;
};

OwnedMatrix make_matrix(const Kernels& kernels, const std::string& type_name, Bytes data,
                        int stored_columns, int first, int step, int rows, bool transposed) {
  const TypeKernels& type = type_named(kernels, type_name);
  require(stored_columns > 0 && stored_columns % type.block_values == 0, "rows split a block");
  OwnedMatrix matrix;
  matrix.type = &type;
  matrix.stored = data;
  matrix.data = data.data();
  matrix.row_bytes = int64_t{stored_columns} / type.block_values * type.block_bytes;
  matrix.stored_rows = data.size() / matrix.row_bytes;
  matrix.rows = rows;
  matrix.columns = transposed ? static_cast<int>(matrix.stored_rows) : stored_columns;
  matrix.first = first;
  matrix.step = step;
  matrix.transposed = transposed;
  require(first >= 0 && step > 0 && rows > 0 && matrix.columns > 0, "a matrix cannot be empty");
  require(first + int64_t{rows - 1} * step < (transposed ? stored_columns : matrix.stored_rows),
          "the rows lie outside the data");
  require(!transposed || (type.block_values == 1 && step <= 2), "this cannot be transposed");
  return matrix;
}

void set_scales(OwnedMatrix& matrix, Bytes scales, bool exponents, int block_rows,
                int block_columns) {
  require(!matrix.transposed && block_rows > 0 && block_columns > 0, "these scales do not apply");
  const int width = (matrix.columns - 1) / block_columns + 1;
  require(width == 1 || (matrix.type->scale_grid && block_columns % kGroup == 0),
          "the scales split a group");
  const int64_t count = ((matrix.stored_rows - 1) / block_rows + 1) * width;
  require(int64_t(scales.size()) >= count * (exponents ? 1 : 4), "there are too few scales");
  matrix.stored_scales = scales;
  matrix.scales = {scales.data(), exponents, block_rows, block_columns, width};
}

void bind_weights(nb::module_& module) {
  module.def("instruction_sets", instruction_sets);
  nb::class_<Kernels>(module, "Kernels")
      .def_static("named", kernels_for, nb::rv_policy::reference)
      .def("matrix", make_matrix, "type"_a, "data"_a.noconvert(), "stored_columns"_a, "first"_a,
           "step"_a, "rows"_a, "transposed"_a = false)
      .def(
          "quantize",
          [](const Kernels& kernels, const std::string& name, Array<const float, 1> values,
             Array<uint8_t, 1> output) {
            const TypeKernels& type = type_named(kernels, name);
            require(type.quantize, "this type has no quantizer");
            require(values.size() % kGroup == 0 && values.size() < 1u << 28 &&
                        output.size() == values.size() / type.block_values * type.block_bytes,
                    "the sizes do not match");
            nb::gil_scoped_release unlocked;
            type.quantize(values.data(), static_cast<int>(values.size()), output.data());
          },
          "type"_a, "values"_a, "output"_a.noconvert());

  nb::class_<OwnedMatrix>(module, "Matrix")
      .def_ro("rows", &Matrix::rows)
      .def_ro("columns", &Matrix::columns)
      .def("set_scales", set_scales)
      .def("set_bias",
           [](OwnedMatrix& matrix, Array<const float, 1> bias) {
             require(int64_t(bias.size()) == matrix.rows, "the bias does not match the rows");
             matrix.stored_bias = bias;
             matrix.bias = bias.data();
           })
      .def(
          "dequantize",
          [](const OwnedMatrix& matrix, Array<float, 2> output) {
            require(!matrix.transposed && int64_t(output.shape(0)) == matrix.rows &&
                        int64_t(output.shape(1)) == matrix.columns,
                    "the output does not match the matrix");
            nb::gil_scoped_release unlocked;
            dequantize_rows(matrix, 0, matrix.rows, output.data());
          },
          "output"_a.noconvert());
}

void bind_strings(nb::module_& module) {
  module.def("strings_size", [](Bytes data, size_t count) {
    return walk_strings({data.data(), data.size()}, count, [](std::string_view) {});
  });
  module.def("strings", [](Bytes data, size_t count) {
    nb::list strings;
    const auto size = walk_strings({data.data(), data.size()}, count, [&](std::string_view text) {
      const nb::object decoded =
          nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
      if (!decoded) throw nb::python_error();
      strings.append(decoded);
    });
    require(size.has_value(), "the strings run past the data");
    return strings;
  });
}

// A program, and the least that a pass must give it.
struct CheckedProgram : Program {
  int64_t stride = 0, output_width = 0, vocabulary = 0;
  size_t states = 0;

  void add(Operation operation, std::initializer_list<std::optional<Slot>> slots = {}) {
    for (const auto& slot : slots) {
      if (slot) use(*slot);
    }
    operations.push_back(std::move(operation));
  }
  void use(const Slot& slot) {
    stride = std::max(stride, slot.offset + int64_t{slot.heads - 1} * slot.step + slot.width);
  }
  int use_state(int number) {
    states = std::max(states, size_t(number) + 1);
    return number;
  }
};

void add_linear(CheckedProgram& program,
                const std::vector<std::tuple<OwnedMatrix*, Slot, std::optional<Slot>>>& parts) {
  std::vector<ops::Projection> projections;
  for (const auto& [matrix, input, output] : parts) {
    require(input.width == matrix->columns && (!output || output->width == matrix->rows),
            "the matrix does not fit its input or output");
    program.use(input);
    output ? program.use(*output) : void(program.output_width = matrix->rows);
    projections.push_back({*matrix, input, output});
  }
  program.add(ops::linear(std::move(projections)));
}

void add_experts(CheckedProgram& program, Slot input,
                 const std::vector<std::tuple<OwnedMatrix*, OwnedMatrix*, OwnedMatrix*>>& matrices,
                 Gating gating, std::optional<Slot> choices, Slot output, ExpertCache& cache,
                 int bank) {
  std::vector<ops::Expert> experts;
  for (const auto& [gate, up, down] : matrices) {
    require(gate->columns == input.width && up->columns == input.width && gate->rows == up->rows &&
                down->columns == up->rows && down->rows == output.width,
            "an expert's matrices do not fit together");
    experts.push_back({*gate, *up, *down});
  }
  std::optional<ops::Routing> routing;
  if (choices) routing = {*choices, &cache, bank};
  program.add(ops::mix_experts(input, std::move(experts), gating, routing, output),
              {input, choices, output});
}

void run(const CheckedProgram& program, Machine& machine, Array<float, 2> activations,
         Array<float, 2> output, std::optional<Array<const int32_t, 1>> token_ids, int position,
         const std::vector<Array<uint8_t, 1>>& state) {
  const int tokens = static_cast<int>(activations.shape(0));
  const int wanted = static_cast<int>(output.shape(0));
  require(int64_t(activations.shape(1)) >= program.stride && wanted <= tokens && position >= 0 &&
              int64_t(output.shape(1)) == program.output_width && state.size() >= program.states,
          "the buffers do not fit the program");
  if (program.vocabulary) {
    require(token_ids && int64_t(token_ids->size()) == tokens, "each token needs an id");
    for (const int32_t id : std::span(token_ids->data(), tokens)) {
      require(id >= 0 && id < program.vocabulary, "a token id is outside the vocabulary");
    }
  }
  std::vector<std::span<uint8_t>> buffers;
  for (const auto& buffer : state) buffers.emplace_back(buffer.data(), buffer.size());
  nb::gil_scoped_release unlocked;
  program.run({machine, activations.data(), int64_t(activations.shape(1)), tokens, position,
               token_ids ? token_ids->data() : nullptr, buffers, output.data(), wanted});
}

// One thread cannot copy as fast as a GPU's link takes bytes away.
void copy(Machine& machine, Array<uint8_t, 1> destination, Bytes source) {
  constexpr size_t kRun = 1 << 17;
  const size_t size = source.size();
  require(destination.size() == size, "the sizes do not match");
  nb::gil_scoped_release unlocked;
  std::lock_guard lock(machine.turn);
  machine.pool.run(static_cast<int>((size + kRun - 1) / kRun), [&](int begin, int end, int) {
    const size_t start = begin * kRun;
    std::memcpy(destination.data() + start, source.data() + start,
                std::min(end * kRun, size) - start);
  });
}

void bind_settings(nb::module_& module) {
  nb::class_<Machine>(module, "Machine")
      .def(nb::init<const Kernels&, int>())
      .def("copy", copy, "destination"_a.noconvert(), "source"_a.noconvert());
  nb::class_<Slot>(module, "Slot").def(nb::init<int, int, int, int>());
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<Gating>(module, "Gating").def(nb::init<Activation, float, float>());
  nb::class_<ops::Router>(module, "Router")
      .def(nb::init<int, bool, bool, float, int, int, int, Values>());
}

void bind_cache(nb::module_& module) {
  using Extents = std::vector<std::tuple<int, int64_t, int64_t, int64_t>>;
  nb::exception<ReadError>(module, "ReadError");
  nb::class_<ExpertCache>(module, "ExpertCache")
      .def(nb::init<int, int64_t>())
      .def("add_file", [](ExpertCache& cache, nb::bytes path, uint64_t device,
                          uint64_t inode) { return cache.add_file(path.c_str(), device, inode); })
      .def("add_bank",
           [](ExpertCache& cache, const std::vector<Extents>& experts) {
             std::vector<std::vector<Extent>> bank;
             for (const Extents& extents : experts) {
               bank.emplace_back();
               for (const auto& [file, offset, size, skipped] : extents) {
                 bank.back().push_back({file, offset, size, skipped});
               }
             }
             return cache.add_bank(bank);
           })
      .def("request",
           [](ExpertCache& cache, int bank, const std::vector<int>& experts, bool is_use) {
             std::vector<ExpertCache::Need> needs;
             for (const int expert : experts) {
               require(expert >= 0 && expert < cache.bank_size(bank), "there is no such expert");
               needs.push_back({expert, 1});
             }
             cache.request(bank, needs, is_use ? 1 : 0, false);
           })
      .def(
          "next",
          [](ExpertCache& cache) {
            std::vector<std::tuple<int, std::array<uintptr_t, 3>>> experts;
            for (const auto& [expert, data] : cache.next()) {
              experts.push_back({expert, std::bit_cast<std::array<uintptr_t, 3>>(data)});
            }
            return experts;
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "view",
          [](const ExpertCache& cache, uintptr_t address, size_t size) {
            const auto* start = reinterpret_cast<const uint8_t*>(address);
            require(cache.holds(start, size), "these bytes are not the cache's");
            return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(start, {size});
          },
          nb::rv_policy::reference_internal)
      .def("counts", &ExpertCache::counts);
}

void bind_program(nb::module_& module) {
  using Self = CheckedProgram&;
  nb::class_<CheckedProgram>(module, "Program")
      .def(nb::init<>())
      .def("embed",
           [](Self self, const OwnedMatrix& table, float scale, Slot output) {
             require(!table.transposed && table.columns == output.width, "a misshapen embedding");
             self.vocabulary = table.rows;
             self.add(ops::embed(table, scale, output), {output});
           })
      .def("normalize",
           [](Self self, Slot input, Values weight, float epsilon, Slot output) {
             require(std::ssize(weight) == input.width, "a misshapen norm");
             self.add(ops::normalize(input, std::move(weight), epsilon, output), {input, output});
           })
      .def("add", [](Self self, Slot target, Slot source,
                     float scale) { self.add(ops::add(target, source, scale), {target, source}); })
      .def("gate",
           [](Self self, Slot target, Slot gates, Activation activation) {
             self.add(ops::gate(target, gates, activation), {target, gates});
           })
      .def("gather",
           [](Self self, std::vector<int> offsets, Slot output) {
             require(std::ssize(offsets) == output.size(), "each value needs an offset");
             for (const int offset : offsets) self.use({offset, 1, 1, 1});
             self.add(ops::gather(std::move(offsets), output), {output});
           })
      .def("angles",
           [](Self self, std::vector<double> frequencies, float scale, Slot output) {
             require(std::ssize(frequencies) == output.width, "each pair needs a frequency");
             self.add(ops::angles(std::move(frequencies), scale, output), {output});
           })
      .def("rotate",
           [](Self self, Slot target, Slot angles, bool interleaved) {
             require(2 * angles.width <= target.width, "there are more angles than pairs");
             self.add(ops::rotate(target, angles, interleaved), {target, angles});
           })
      .def("keep_wanted", [](Self self) { self.add(ops::keep_wanted()); })
      .def("linear", add_linear)
      .def(
          "attend",
          [](Self self, const Kernels& kernels, Slot queries, Slot keys, std::optional<Slot> values,
             Slot output, const std::string& type_name, int cache, float scale, int window,
             Values sinks) {
            const TypeKernels& type = type_named(kernels, type_name);
            require(type.weigh, "a cache cannot have this type");
            require(queries.heads % keys.heads == 0 && queries.width == keys.width,
                    "the queries do not fit the keys");
            self.add(ops::attend({queries, keys, values, output, &type, self.use_state(cache),
                                  scale, window, std::move(sinks)}),
                     {queries, keys, values, output});
          },
          "kernels"_a, "queries"_a, "keys"_a, "values"_a.none(), "output"_a, "type"_a, "cache"_a,
          "scale"_a, "window"_a, "sinks"_a)
      .def("delta_net",
           [](Self self, Slot mixed, Slot rates, Slot decays, Slot output, int key_heads,
              int key_width, int state, Values convolution, Values scales, Values biases) {
             self.add(ops::delta_net({mixed, rates, decays, output, key_heads, key_width,
                                      self.use_state(state), convolution, scales, biases}),
                      {mixed, rates, decays, output});
           })
      .def("route",
           [](Self self, Slot scores, const ops::Router& router, Slot choices) {
             self.add(ops::route(scores, router, choices), {scores, choices});
           })
      .def("mix_experts", add_experts, "input"_a, "experts"_a, "gating"_a, "choices"_a.none(),
           "output"_a, "cache"_a, "bank"_a)
      .def("run", run, "machine"_a, "activations"_a.noconvert(), "output"_a.noconvert(),
           "token_ids"_a.none(), "position"_a, "state"_a.noconvert());
}

// The function keeps its program, the matrices that it points into, and the machine alive.
void make_function(Function* function, const CheckedProgram& program, nb::handle /*matrices*/,
                   Machine& machine, Slot input, Slot output, std::optional<Slot> choices,
                   int64_t stride, int chunk) {
  for (const Slot& slot : {input, output, choices.value_or(input)}) {
    require(slot.step == slot.width && slot.size() > 0 && slot.offset + slot.size() <= stride,
            "a slot does not fit the function");
  }
  require(stride >= program.stride && input.heads == output.heads && chunk > 0 && !program.states &&
              !program.vocabulary && !program.output_width,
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
    nb::gil_scoped_release unlocked;
    function(tokens, x->values, chosen ? chosen->values : nullptr, values);
  }
  return result;
}

void bind_function(nb::module_& module) {
  nb::class_<Function>(module, "Function")
      .def("__init__", make_function, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>())
      .def("run", call, "input"_a, "choices"_a = nb::none());
}

}  // namespace
}  // namespace hybridload

NB_MODULE(_native, module) {
  using namespace hybridload;
  nb::set_leak_warnings(false);  // a model that is still open at exit is no mistake
  bind_strings(module);
  bind_weights(module);
  bind_settings(module);
  bind_cache(module);
  bind_program(module);
  bind_function(module);
  module.def("sample", [](Array<const float, 1> logits, float temperature, int top_k, float top_p,
                          float min_p, double uniform) {
    return sample({logits.data(), logits.size()}, {temperature, top_k, top_p, min_p}, uniform);
  });
}
