// The GPU's kernels and launchers, compiled for the host: without nvcc, they get emulator.h.
#include "cuda/kernels.cu"
