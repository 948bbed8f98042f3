// Step 1, and the reference: one thread for each point, 64-bit indices, and a test on every read.
#pragma once

#include "job.cuh"

namespace gs5d {

template <class T>
__device__ __forceinline__ void sample_point(const Job& job, int64_t item, int64_t point,
                                             int64_t first_channel, int64_t end_channel) {
    const gs5d_problem& p = job.problem;
    float at[3];
    with_grid(job, [&](auto* grid) {
        for (int axis = 0; axis < 3; ++axis) at[axis] = grid[3 * (item * p.points + point) + axis];
    });
    locate(job.space, at);
    Neighbours<int64_t> around[3];
    for (int axis = 0; axis < 3; ++axis) {
        around[axis] = neighbours<int64_t>(job.space, axis, at[axis], job.nearest);
    }
#pragma unroll 1
    for (int64_t channel = first_channel; channel < end_channel; ++channel) {
        const int64_t plane = item * p.channels + channel;
        const T* source = static_cast<const T*>(job.volume) + plane * p.depth * p.height * p.width;
        const float sum = sample(job.space, around, [&](int64_t i) { return float(source[i]); });
        static_cast<T*>(job.output)[plane * p.points + point] = T(sum);
    }
}

template <class T>
__global__ __launch_bounds__(kThreads) void plain(const __grid_constant__ Job job) {
    const gs5d_problem& p = job.problem;
    const int64_t first = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    for (int64_t i = first; i < p.batch * p.points; i += int64_t(gridDim.x) * kThreads) {
        sample_point<T>(job, i / p.points, i % p.points, 0, p.channels);
    }
}

}  // namespace gs5d
