#define HL_TARGET avx512_vnni
#include "cpu/simd/avx512.h"
// The kernels are written in terms of the header above.
#include "cpu/kernels/table.h"

namespace hybridload::avx512_vnni {
extern const Kernels kKernels = make_kernels(AllTypes{});
}
