// Step 4: choose between the direct and the packed route, on the GPU.
//
// The host cannot look at the grid without waiting for it. So it queues two kernels, and every
// block of both looks at the same few points and reaches the same verdict. On a smooth grid the
// first kernel does all the work and the second returns at once.
#pragma once

#include "direct.cuh"
#include "gather_bricks.cuh"
#include "gather_records.cuh"

namespace gs5d {

// For the first warp, which covers eight runs of four points: how many rows of the volume lie
// between this thread's point and the one before it. A cache line along x counts as a row.
__device__ __forceinline__ float rows_stepped(const Job& job) {
    const uint64_t point = job.runs[threadIdx.x / 4] + threadIdx.x % 4;
    float at[3], rows = 0;
    with_grid(job, [&](auto* grid) {
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) at[axis] = grid[3 * point + axis];
    });
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const float step = fabsf(at[axis] - __shfl_up_sync(kWholeWarp, at[axis], 1, 4));
        rows = fmaf(step, job.space.scale[axis] * (axis ? 1.f : 1.f / 32), rows);
    }
    return rows;
}

template <class L>
__device__ __forceinline__ bool takes_packed_route(const Job& job) {
    if (job.route != GS5D_AUTO) return job.route == GS5D_PACKED;
    // Where the two routes take equally long. The fewer channels share a request, the later it is.
    constexpr float kRows = L::kLanes > 1 ? 0.45f : L::kChannels > 1 ? 0.8f : 6.f;
    constexpr int kSteps = 24;
    return __syncthreads_count(threadIdx.x < 32 && rows_stepped(job) > kRows) > kSteps / 2;
}

template <class L>
__global__ __launch_bounds__(kThreads, L::kChannels == 1 ? 4 : 8) void direct_or_pack(
    const __grid_constant__ Job job) {
    wait_for_previous_kernel();
    if (takes_packed_route<L>(job)) {
        pack<L>(job);
    } else if constexpr (L::kChannels == 1) {
        direct_one_channel<typename L::Element>(job);
    } else {
        direct_channels<typename L::Element>(job);
    }
}

// For when the host has already decided. It reaches its first load sooner.
template <class L>
__global__ __launch_bounds__(kThreads) void pack_only(const __grid_constant__ Job job) {
    pack_tile<L, true>(job, blockIdx.y, blockIdx.x);
}

template <class L>
using Gather = std::conditional_t<L::kLanes == 1, BrickGather<L>, RecordGather<L>>;

template <class L>
__global__ __launch_bounds__(
    Gather<L>::kBlockThreads,
    Gather<L>::kBlocksPerSm) void gather_if_packed(const __grid_constant__ Job job) {
    if (takes_packed_route<L>(job)) {
        Gather<L>::run(job);
    } else if (blockIdx.x == 0) {
        wait_for_previous_kernel();  // What follows this kernel relies on the first being done.
    }
}

}  // namespace gs5d
