// The kernels for bf16 volumes. Each type has a file, so that they compile side by side.
#include "launch.cuh"

template cudaError_t gs5d::launch<__nv_bfloat16>(const Job&, const Packing&, cudaStream_t);
