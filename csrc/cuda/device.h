// All that the kernels use of CUDA. emulator.h supplies the same for the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#define HL_INLINE __device__ __forceinline__
#define HL_UNROLL _Pragma("unroll")
#define HL_TABLE alignas(16) __device__ constexpr

namespace hybridload::gpu {

constexpr int kThreads = 128;  // in a team, which is what CUDA calls a block

struct Team {
  int64_t number;

  // Calls body(thread) on all threads, and waits for them. All must get here, or none.
  HL_INLINE void each_thread(auto body) const {
    body(static_cast<int>(threadIdx.x));
    __syncthreads();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads) run_teams(const Kernel kernel) {
  __shared__ float shared[kThreads];
  kernel(Team{blockIdx.x}, shared);
}

template <class Kernel>
void launch(const Kernel& kernel, unsigned teams, void* stream) {
  run_teams<<<teams, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(kernel);
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

// The address must be a multiple of the value's size.
template <class Value>
HL_INLINE Value load(const void* from) {
  return *static_cast<const Value*>(from);
}

template <class Value>
HL_INLINE void store(void* to, const Value& value) {
  *static_cast<Value*>(to) = value;
}

HL_INLINE float as_floats(uint32_t bits) { return __uint_as_float(bits); }
HL_INLINE uint32_t bits_of(float value) { return __float_as_uint(value); }
HL_INLINE float half_to_float(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}
HL_INLINE uint16_t to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }
HL_INLINE uint16_t to_bfloat(float value) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

}  // namespace hybridload::gpu
