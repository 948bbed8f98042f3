// Step 2, for smooth grids: read the volume where it lies.
//
// Neighbouring points then share cache lines, and what is left to save is instructions and waiting.
// Indices are 32-bit, no read has a bounds test, and the channels are shared out among blocks so
// that a small problem still fills the GPU. Blocks are numbered (points, share of channels, item).
#pragma once

#include "plain.cuh"

namespace gs5d {

constexpr int kPrefetchChannels = 4;
// With one channel there is no loop to keep loads in flight, so a thread takes several points.
constexpr int kOneChannelPoints = 8;

// The 2×2×2 window of a point. It has six weights for eight voxels, to save registers.
struct Stencil {
    int32_t offset;
    float sides[2], rows[4];
};

__device__ __forceinline__ Stencil stencil(const Job& job, const float (&at)[3]) {
    const Window x = window(job.space, 0, at[0]), y = window(job.space, 1, at[1]),
                 z = window(job.space, 2, at[2]);
    return {z.first * job.plane_step + y.first * job.row_step + x.first,
            {x.weight[0], x.weight[1]},
            {y.weight[0] * z.weight[0], y.weight[1] * z.weight[0], y.weight[0] * z.weight[1],
             y.weight[1] * z.weight[1]}};
}

template <class T>
__device__ __forceinline__ float blend(const Job& job, const Stencil& stencil, const T* near) {
    const T* far = settled(near + job.plane_step);
    const T* rows[4] = {near, near + job.row_step, far, far + job.row_step};
    float sides[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        sides[i % 2] = fmaf(stencil.rows[i / 2], float(rows[i / 2][i % 2]), sides[i % 2]);
    }
    return fmaf(stencil.sides[1], sides[1], stencil.sides[0] * sides[0]);
}

// The nearest voxel's index, or -1 for one outside the volume.
__device__ __forceinline__ int32_t nearest_voxel(const Job& job, const float (&at)[3]) {
    const auto x = neighbours<int32_t>(job.space, 0, at[0], true),
               y = neighbours<int32_t>(job.space, 1, at[1], true),
               z = neighbours<int32_t>(job.space, 2, at[2], true);
    if (!(x.inside[0] && y.inside[0] && z.inside[0])) return -1;
    return z.first * job.plane_step + y.first * job.row_step + x.first;
}

// A NaN may have come from a voxel of the window that is no neighbour; the plain code settles it.
// It is kept out of line, so that its appetite for registers does not slow the usual case.
template <class T>
__device__ __noinline__ void redo(const Job& job, int points) {
    const uint32_t channel = blockIdx.y * job.block_channels;
    const uint32_t end = min(channel + job.block_channels, job.channels);
    uint32_t point = blockIdx.x * points * kThreads + threadIdx.x;
    for (; points-- && point < job.points; point += kThreads) {
        sample_point<T>(job, blockIdx.z, point, channel, end);
    }
}

template <class T>
__device__ __forceinline__ void direct_one_channel(const Job& job) {
    const uint32_t first = blockIdx.x * kOneChannelPoints * kThreads + threadIdx.x;
    if (first >= job.points) return;
    float at[kOneChannelPoints][3], values[kOneChannelPoints], zero_if_finite = 0;
    read_points(job, blockIdx.z, first, at);
#pragma unroll
    for (auto& point : at) locate(job.space, point);

    // Nothing is written until all is read, or each read would have to wait for the last write.
    const T* source = settled(static_cast<const T*>(job.volume) + size_t(blockIdx.z) * job.voxels);
    if (job.nearest) {
#pragma unroll
        for (int i = 0; i < kOneChannelPoints; ++i) {
            const int32_t voxel = nearest_voxel(job, at[i]);
            values[i] = voxel < 0 ? 0.f : float(source[voxel]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < kOneChannelPoints; ++i) {
            const Stencil around = stencil(job, at[i]);
            values[i] = blend(job, around, settled(source + around.offset));
            zero_if_finite = fmaf(values[i], 0, zero_if_finite);
        }
    }
    T* target = static_cast<T*>(job.output) + size_t(blockIdx.z) * job.points + first;
#pragma unroll
    for (int i = 0; i < kOneChannelPoints; ++i) {
        if (first + i * kThreads < job.points) write_once(target + i * kThreads, T(values[i]));
    }
    if (zero_if_finite != 0) redo<T>(job, kOneChannelPoints);
}

template <class T>
__device__ __forceinline__ void copy_channels(const Job& job, int32_t voxel, const T* source,
                                              T* target, int count) {
    constexpr int kBatch = 4;
    source += max(voxel, 0);
#pragma unroll 1
    for (int left = count; left > 0; left -= kBatch) {
        T values[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i, source = settled(source + job.voxels)) {
            values[i] = voxel >= 0 && i < left ? *source : T(0.f);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i, target = settled(target + job.points)) {
            if (i < left) write_once(target, values[i]);
        }
    }
}

template <class T>
__device__ __forceinline__ void direct_channels(const Job& job) {
    const uint32_t point = blockIdx.x * kThreads + threadIdx.x;
    if (point >= job.points) return;
    float at[1][3];
    read_points(job, blockIdx.z, point, at);

    const uint32_t channel = blockIdx.y * job.block_channels;
    const int count = min(job.block_channels, job.channels - channel);
    const size_t plane = size_t(blockIdx.z) * job.channels + channel;
    const T* source = settled(static_cast<const T*>(job.volume) + plane * job.voxels);
    T* target = settled(static_cast<T*>(job.output) + plane * job.points + point);

    // A warp's reads straggle over many rows, and each miss waits for DRAM. So the threads also
    // sweep the later channels in order, each at the place that its point has in the grid.
    const T* ahead = settled(source + min(uint32_t(point * job.voxels_a_point), job.voxels - 1));
    const int prefetched = min(job.prefetched_channels, count);
    const auto prefetch = [&](int i) {
        ahead = settled(ahead + job.voxels);
        if (i < prefetched) asm volatile("prefetch.global.L2 [%0];" ::"l"(ahead));
    };
#pragma unroll
    for (int i = 1; i < kPrefetchChannels; ++i) prefetch(i);

    locate(job.space, at[0]);
    if (job.nearest) return copy_channels(job, nearest_voxel(job, at[0]), source, target, count);
    const Stencil around = stencil(job, at[0]);
    source += around.offset;
    float zero_if_finite = 0;
    int i = 0;
#pragma unroll 1
    do {
        const float value = blend(job, around, settled(source));
        prefetch(i + kPrefetchChannels);
        zero_if_finite = fmaf(value, 0, zero_if_finite);
        write_once(target, T(value));
        source += job.voxels;
        target += job.points;
    } while (++i < count);
    if (zero_if_finite != 0) redo<T>(job, 1);
}

}  // namespace gs5d
