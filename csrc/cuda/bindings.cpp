// The Python modules hybridload._cuda and hybridload._cuda_emulator; HL_MODULE says which.
// They take addresses and a stream's handle as numbers, so nothing here links against torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <stdexcept>

#include "cuda/matrix.h"

namespace hybridload::gpu {
namespace {

// As in hybridload/backends/torch/packing.py.
using Form = std::tuple<std::string, int, int, int64_t, bool, int, int>;

template <class Element>
Element* at(uintptr_t address) {
  return reinterpret_cast<Element*>(address);
}

Matrices matrices_at(const Form& form, uintptr_t data, int64_t stride) {
  const auto& [type, rows, columns, scales_at, exponents, block_rows, block_columns] = form;
  return {at<uint8_t>(data), stride,    rows,       columns,
          scales_at,         exponents, block_rows, block_columns};
}

FloatType float_type(const std::string& name) {
  if (name == "F32") return FloatType::kF32;
  if (name == "F16") return FloatType::kF16;
  if (name == "BF16") return FloatType::kBF16;
  throw std::invalid_argument("the output cannot have this type");
}

void bind(nanobind::module_& module) {
  module.def("dequantize",
             [](const Form& form, uintptr_t data, int64_t stride, int count, int first_row,
                int rows, uintptr_t output, const std::string& output_type, uintptr_t stream) {
               const Dequantization job{
                   matrices_at(form, data, stride), count, first_row, rows, at<void>(output),
                   float_type(output_type)};
               dequantize(std::get<0>(form), job, at<void>(stream));
             });
  module.def("multiply",
             [](const Form& form, uintptr_t data, int64_t stride, uintptr_t slots, uintptr_t inputs,
                int tokens, int per_token, uintptr_t output, uintptr_t stream) {
               const Product job{matrices_at(form, data, stride),
                                 at<int32_t>(slots),
                                 at<float>(inputs),
                                 tokens,
                                 per_token,
                                 at<float>(output)};
               multiply(std::get<0>(form), job, at<void>(stream));
             });
}

}  // namespace
}  // namespace hybridload::gpu

#define HL_DEFINE_MODULE(name) \
  NB_MODULE(name, module) { hybridload::gpu::bind(module); }
HL_DEFINE_MODULE(HL_MODULE)
