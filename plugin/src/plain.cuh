// Step 1, and the reference: one thread for each point, 64-bit indices, and a test on every read.
#pragma once

#include "job.cuh"

namespace gs5d {

template <class T>
__device__ __forceinline__ void sample_point(const Job& job, int64_t item, int64_t point,
                                             int64_t first_channel, int64_t end_channel) {
    const gs5d_problem& p = job.problem;
    const int64_t* strides = job.layout.volume_strides;
    float at[3];
    Coordinates coordinates;
    coordinates.read(job, grid_at(job, item, point));
    coordinates.convert(job, at);
    locate(job.space, at);
    Neighbours<int64_t> around[3];
    for (int axis = 0; axis < 3; ++axis) {
        around[axis] = neighbours<int64_t>(job.space, axis, at[axis], job.nearest);
    }
#pragma unroll 1
    for (int64_t channel = first_channel; channel < end_channel; ++channel) {
        const T* source =
            static_cast<const T*>(job.volume) + item * strides[0] + channel * strides[1];
        const float sum = sample(around, [&](int64_t x, int64_t y, int64_t z) {
            return float(source[z * strides[2] + y * strides[3] + x * strides[4]]);
        });
        const int64_t index = job.layout.channels_last_output ? point * p.channels + channel
                                                              : channel * p.points + point;
        static_cast<T*>(job.output)[item * job.output_item_step + index] = T(sum);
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
