// Step 4: choose between the direct and the packed route, on the GPU.
//
// The host cannot look at the grid without waiting for it. So it queues two kernels, and every
// block of both looks at the same few points and reaches the same verdict. On a smooth grid the
// first kernel does all the work and the second returns at once.
#pragma once

#include "gather_points.cuh"
#include "gather_records.cuh"
#include "pack.cuh"

namespace gs5d {

// For the first warp, which covers eight runs of four points: how many rows of the volume lie
// between this thread's point and the one before it. A cache line along x counts as a row.
__device__ __forceinline__ float rows_stepped(const Job& job) {
    const int64_t offset = job.probes[threadIdx.x / 4] + threadIdx.x % 4 * job.grid_steps[1];
    float at[3], rows = 0;
    Coordinates coordinates;
    coordinates.read<false>(job, static_cast<const char*>(job.grid) + offset);
    coordinates.convert(job, at);
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        at[axis] = fminf(fmaxf(at[axis], -1.5f), 1.5f);  // A step outside the volume costs nothing.
        const float step = fabsf(at[axis] - __shfl_up_sync(kWholeWarp, at[axis], 1, 4));
        rows = fmaf(step, job.space.scale[axis] * (axis ? 1.f : 1.f / 32), rows);
    }
    return rows;
}

__device__ __forceinline__ bool takes_packed_route(const Job& job) {
    constexpr int kSteps = 24;
    const bool jumps = threadIdx.x < 32 && rows_stepped(job) > job.scattered_rows;
    return __syncthreads_count(jumps) > kSteps / 2;
}

template <class Pack, class Direct>
__global__ __launch_bounds__(kThreads, Direct::kBlocksPerSm) void direct_or_pack(
    const __grid_constant__ Job job) {
    wait_for_previous_kernel(), let_next_kernel_start();
    if (!takes_packed_route(job)) return Direct::run(job);
    if (job.tiles_taken && blockIdx.x + threadIdx.x == 0) *job.tiles_taken = 0;
    Pack::run(job);
}

// For when the host has already decided. It reaches its first load sooner.
template <class Pack>
__global__ __launch_bounds__(kThreads) void pack_only(const __grid_constant__ Job job) {
    Pack::template run_tile<true>(job, blockIdx.x);
}

// After packing it may read the grid at once, since that kernel has waited for whatever made it.
template <class Gather>
__global__ __launch_bounds__(Gather::kBlock,
                             Gather::kBlocksPerSm) void gather(const __grid_constant__ Job job) {
    if (!job.follows_packing) wait_for_previous_kernel();
    let_next_kernel_start();
    if (!Gather::kNumbered || job.route != GS5D_AUTO || takes_packed_route(job)) {
        Gather::run(job);
    } else if (blockIdx.x == 0) {
        wait_for_previous_kernel();  // What follows this kernel relies on the first being done.
    }
}

}  // namespace gs5d
