#define HL_TARGET portable
#include "cpu/simd/portable.h"
// The kernels are written in terms of the header above.
#include "cpu/kernels/table.h"

namespace hybridload::portable {
extern const Kernels kKernels = make_kernels(AllTypes{});
}
