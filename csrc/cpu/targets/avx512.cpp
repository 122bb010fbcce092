#define HL_TARGET avx512
#include "cpu/simd/avx512.h"
// The kernels are written in terms of the header above.
#include "cpu/kernels/table.h"

namespace hybridload::avx512 {
extern const Kernels kKernels = make_kernels(AllTypes{});
}
