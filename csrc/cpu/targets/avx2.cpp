#define HL_TARGET avx2
#include "cpu/simd/avx2.h"
// The kernels are written in terms of the header above.
#include "cpu/kernels/table.h"

namespace hybridload::avx2 {
extern const Kernels kKernels = make_kernels(AllTypes{});
}
