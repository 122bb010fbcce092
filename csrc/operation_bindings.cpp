// Binds every operation of operations.h as a static method of `_native.Operation`, which takes its
// fields by name, and the types of those fields.
#include "operation_bindings.h"

#include <sstream>
#include <utility>

namespace hybridload {
namespace {

// What Python passes for a field.
template <class Field>
struct Given {
  using Type = Field;
  static const Field& take(const Field& value, BoundOperation&) { return value; }
};
template <class Element>
struct Given<Constants<Element>> {
  using Type = std::optional<Array<const Element, 1>>;
  static Constants<Element> take(const Type& array, BoundOperation& owner) {
    if (!array || !array->size()) return {};
    owner.arrays.emplace_back(*array);
    return {array->data(), static_cast<int>(array->size())};
  }
};

template <class Op, class... Fields>
BoundOperation make(const typename Given<Fields>::Type&... given) {
  BoundOperation bound;
  Op& operation = bound.operation.emplace<Op>();
  operation.fields() = std::tuple(Given<Fields>::take(given, bound)...);
  operation.check();
  return bound;
}

// "a, b" gives {"a", "b"}.
std::vector<std::string> names_in(const char* list) {
  std::vector<std::string> names;
  std::istringstream stream(list);
  for (std::string name; std::getline(stream >> std::ws, name, ',');) names.push_back(name);
  return names;
}

template <class Op, class... Fields>
void bind_operation(nb::class_<BoundOperation>& type, std::tuple<Fields&...>*) {
  const std::vector<std::string> names = names_in(Op::kFields);
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    type.def_static(Op::kName, make<Op, Fields...>, nb::arg(names[kIndex].c_str())...);
  }(std::index_sequence_for<Fields...>{});
}

template <class... Ops>
void bind_each(nb::class_<BoundOperation> type, std::variant<Ops...>*) {
  (bind_operation<Ops>(type, static_cast<decltype(Ops().fields())*>(nullptr)), ...);
}

void make_state(State* state, int number, const std::string& kv_type, int ring, int window,
                int ratio) {
  require(kv_type == "F16" || kv_type == "Q8_0", "a cache cannot have this type");
  require(number >= 0 && ratio > 0 && kPage % ratio == 0, "entries would straddle pages");
  *state = {number, kv_type == "Q8_0", ring, window, ratio};
}

void make_block_rule(BlockRule* rule, int block, int kernel, int stride, int first_blocks,
                     int local_blocks, int top_k, int coarsening, int dense_until,
                     bool by_products) {
  require(stride > 0 && kPage % stride == 0 && block >= stride && block % stride == 0 &&
              kernel >= stride && kernel % stride == 0 && first_blocks >= 0 && local_blocks > 0 &&
              top_k >= 0 && coarsening > 0 &&
              dense_until / block >= int64_t{first_blocks} + local_blocks + top_k,
          "a misshapen rule for blocks");
  require(!by_products || (kernel == 1 && !first_blocks && kPage % block == 0),
          "blocks of this shape cannot be scored by products");
  *rule = {block, kernel,     stride,      first_blocks, local_blocks,
           top_k, coarsening, dense_until, by_products};
}

void bind_field_types(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_silu", Activation::kClampedSilu)
      .value("relu2", Activation::kReluSquared)
      .value("silu_then_clamp", Activation::kSiluThenClamp)
      .value("situ", Activation::kSitu);
  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::kSoftmax)
      .value("sigmoid", Scoring::kSigmoid)
      .value("as_given", Scoring::kAsGiven);
  nb::enum_<op::MathFunction>(module, "MathFunction")
      .value("sigmoid", op::MathFunction::kSigmoid)
      .value("silu", op::MathFunction::kSilu)
      .value("softplus", op::MathFunction::kSoftplus)
      .value("exp", op::MathFunction::kExp)
      .value("signed_sqrt", op::MathFunction::kSignedSqrt)
      .value("tanh", op::MathFunction::kTanh);
  nb::class_<Slot>(module, "Slot").def(nb::init<int, int, int, int>());
  nb::class_<Gating>(module, "Gating")
      .def(nb::init<Activation, float, float, bool>(), "activation"_a, "alpha"_a, "limit"_a,
           "gated"_a = true);
  nb::class_<State>(module, "State")
      .def("__init__", make_state, "number"_a, "kv_type"_a = "F16", "ring"_a = 0, "window"_a = 0,
           "ratio"_a = 1);
  nb::class_<BlockRule>(module, "BlockRule")
      .def("__init__", make_block_rule, nb::kw_only(), "block"_a, "kernel"_a, "stride"_a,
           "first_blocks"_a, "local_blocks"_a, "top_k"_a, "coarsening"_a, "dense_until"_a,
           "by_products"_a);
}

}  // namespace

void bind_operations(nb::module_& module) {
  bind_field_types(module);
  bind_each(
      {module, "Operation", "An operation without a matrix, which any device's program takes."},
      static_cast<op::Any*>(nullptr));
}

}  // namespace hybridload
