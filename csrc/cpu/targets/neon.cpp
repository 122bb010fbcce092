#define HL_TARGET neon
#include "cpu/simd/neon.h"
// The kernels are written in terms of the header above.
#include "cpu/kernels/table.h"

namespace hybridload::neon {
extern const Kernels kKernels = make_kernels(AllTypes{});
}
