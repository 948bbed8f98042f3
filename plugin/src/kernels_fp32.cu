// The kernels for fp32 volumes. Each type has a file, so that they compile side by side.
#include "launch.cuh"

template cudaError_t gs5d::launch<float>(const Job&, const Packing&, cudaStream_t);
