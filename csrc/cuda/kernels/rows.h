// The kernel that runs a list of row operations, with one or more blocks for each token.
#pragma once

#include <tuple>

#include "cuda/kernels/fetch.h"
#include "cuda/kernels/row_experts.h"
#include "cuda/kernels/row_formats.h"
#include "cuda/kernels/row_math.h"
#include "cuda/kernels/row_select.h"

namespace hybridload::HL_TARGET {

template <int kPlace, class... Operations>
HL_INLINE void run_as(const Row& row, const RowOperation& erased, row::List<Operations...>) {
  if constexpr (kPlace < sizeof...(Operations)) {
    run(row, erased.as<std::tuple_element_t<kPlace, std::tuple<Operations...>>>());
  }
}

// Only a switch is sure to become one jump. A chain of ifs nests so deep that nvcc spills.
HL_INLINE void run_any(const Row& row, const RowOperation& erased) {
  static_assert(row::count_of(row::All{}) <= 36);
  // clang-format off
#define HL_CASE(n) case n: return run_as<n>(row, erased, row::All{});
#define HL_CASES(n) HL_CASE(n) HL_CASE(n + 1) HL_CASE(n + 2) HL_CASE(n + 3)
  switch (erased.kind) {
    HL_CASES(0) HL_CASES(4) HL_CASES(8) HL_CASES(12)
    HL_CASES(16) HL_CASES(20) HL_CASES(24) HL_CASES(28) HL_CASES(32)
  }
#undef HL_CASES
#undef HL_CASE
  // clang-format on
}

// The operations are copied behind kRowsShared, all at once and while the last kernel ends. As
// arguments, each would miss the constant cache in its turn.
HL_KERNEL(1024, 1) run_rows(HL_ARGUMENTS Rows job) {
  uint8_t* const copy = shared_memory() + kRowsShared;
  // This adds 0. If ptxas sees that all threads have the same operands, it keeps them in its few
  // uniform registers, and spills those.
  const auto* operations = reinterpret_cast<const RowOperation*>(copy) + threadIdx.x / blockDim.x;
  HL_DO_NOT_UNROLL for (unsigned at = 8 * threadIdx.x; at < job.count * sizeof(RowOperation);
                        at += 8 * blockDim.x) {
    store(copy + at, load<uint64_t>(reinterpret_cast<const uint8_t*>(job.operations) + at));
  }
  sync_block();
  for (int index = 0; index < job.count && !blockIdx.x; ++index) {
    if (const auto* norm = operations[index].get_if<op::RmsNorm>()) prefetch_all(norm->weights);
    if (const auto* affine = operations[index].get_if<op::Affine>())
      prefetch_all(affine->scales), prefetch_all(affine->shifts);
  }
  await_earlier_kernels();
  Row row = row_of(job.tokens, blockIdx.x);
  for (int index = 0; index < job.count; ++index) {
    const RowOperation& operation = operations[index];
    const int head = blockIdx.y - operation.first_block;
    if (head < 0 || head >= operation.blocks) continue;
    row.only_head = operation.blocks > 1 ? head : -1;
    run_any(row, operation);
    sync_block();
  }
}

}  // namespace hybridload::HL_TARGET
