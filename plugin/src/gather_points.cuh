// A thread for each point. This is all of the direct route for a volume of planes, and it samples
// whatever else has no more than one Vector to read at a time: tables, bricks and short records.
#pragma once

#include "direct.cuh"
#include "plain.cuh"
#include "tile.cuh"

namespace gs5d {

// A NaN may have come from a voxel of the window that is no neighbour; the plain code settles it.
// It is kept out of line, so that its appetite for registers does not slow the usual case.
template <class T>
__device__ __noinline__ void redo(const Job& job, uint3 place, int count) {
    const Tile tile(job, place);
    const uint32_t channel = tile.first_group * count;
    const uint32_t end = min(channel + tile.groups * count, job.channels);
    for (uint32_t point = tile.begin + threadIdx.x; point < tile.end; point += blockDim.x) {
        sample_point<T>(job, tile.item, point, channel, end);
    }
}

// A thread reads Count channels of each of Points points before it waits for any.
template <class T, int Count, Order order, int Points = 1>
struct PointGather {
    using Word = Bits<Count * sizeof(T)>;
    // A loop over many planes does best with one point, and every register spared for more threads.
    // Elsewhere a thread takes turns, and fetches its next coordinates while it samples.
    static constexpr bool kPlanar = Count == 1 && order <= kPaired, kLean = kPlanar && Points == 1;
    static constexpr int kBlock = kPlanar ? kThreads : 128, kTurn = kBlock * Points;
    static constexpr int kBlocksPerSm = kPlanar && !kLean ? 4 : 8;
    static constexpr int kPrefetchedChannels = 4;
    // Bricks may have fewer blocks than tiles. The others' blocks are (run, share, item).
    static constexpr bool kNumbered = order == kBricks, kOneGroup = kNumbered || Points > 1;

    __device__ __forceinline__ static void run(const Job& job) {
        uint32_t number = blockIdx.x;
#pragma unroll 1
        do {
            job.nearest ? run_tile<true>(job, number) : run_tile<false>(job, number);
        } while (kNumbered && gridDim.x < job.tiles &&
                 (number = take_tile(job, number)) < job.tiles);
    }

    template <bool Nearest>
    __device__ __forceinline__ static void run_tile(const Job& job, uint32_t number) {
        const auto place = [&] {
            return kNumbered ? Tile::place_of(job, number) : uint3(blockIdx);
        };
        const Tile tile(job, place());
        const uint32_t point = tile.begin + threadIdx.x;
        if (kLean && point >= job.points) return;
        int ahead = tile.end - point;  // Points from this one to the tile's end.
        const char* grid = tile.grid(job, point);
        Coordinates next[Points] = {};
        const auto fetch = [&](int skipped) {
#pragma unroll
            for (int i = 0; i < Points; ++i, grid += job.grid_hop) {
                if (kLean || skipped + i * kBlock < ahead) next[i].read(job, grid);
            }
        };
        fetch(0);
        if (!kPlanar) wait_for_previous_kernel();
        const T* source = settled(tile.source<T>(job));
        T* output = tile.output<T>(job, tile.first_group * Count, point);
        const int channels = min(tile.groups * Count, job.channels - tile.first_group * Count);
        float zero_if_finite = 0;
#pragma unroll 1
        do {
            float at[Points][3];
            T* to[Points];
#pragma unroll
            for (int i = 0; i < Points;
                 ++i, output = settled(output + uint64_t(kBlock) * job.point_step)) {
                next[i].convert(job, at[i]), locate(job.space, at[i]);
                to[i] = output;
            }
            if (!kLean) fetch(kTurn);
            if (!Nearest) sample(job, source, at, to, channels, ahead, point, zero_if_finite);
#pragma unroll
            for (int i = 0; Nearest && i < Points; ++i) {
                if (kLean || i * kBlock < ahead) copy(job, source, at[i], to[i], channels);
            }
        } while (!kLean && (ahead -= kTurn) > -int(threadIdx.x % 32));  // A warp stays whole.
        if (zero_if_finite != 0) redo<T>(job, place(), Count);
    }

    __device__ __forceinline__ static void sample(const Job& job, const T* source,
                                                  const float (&at)[Points][3], T* (&to)[Points],
                                                  int left, int ahead, uint32_t point,
                                                  float& zero_if_finite) {
        Stencil stencils[Points];
        const T* from[Points];
        bool near = false;
#pragma unroll
        for (int i = 0; i < Points; ++i) {
            stencils[i] = stencil<order, T, Count>(job, at[i]);
            from[i] = settled(source + stencils[i].offset);
            near |= stencils[i].near;
        }
        if (kLean && !__any_sync(__activemask(), near)) {  // The whole warp is outside the volume.
#pragma unroll 2
            for (; left--; to[0] = settled(to[0] + job.channel_step)) write_once(to[0], T(0.f));
            return;
        }

        // A warp's reads straggle over many rows, and each miss waits for DRAM. So the threads also
        // sweep the later channels in order, each at the place that its point has in the grid.
        const T* swept = settled(source + min(uint32_t(point * job.sweep_step), job.sweep_end));
        const auto prefetch = [&](int channel) {
            swept = settled(swept + job.source.group_step);
            if (kLean && job.sweep_end && channel < left) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"(swept));
            }
        };
#pragma unroll
        for (int i = 1; kLean && i < kPrefetchedChannels; ++i) prefetch(i);

#pragma unroll 1
        do {
            Word corners[Points][8];
#pragma unroll
            for (int i = 0; i < Points; ++i) {
                if constexpr (order == kBricks) {
                    read_bricks<Count>(job, source, stencils[i].offset, stencils[i].step,
                                       is_scattered(at[i]), corners[i]);
                } else if constexpr (order == kPaired) {
                    read_pairs(stencils[i].step, from[i], corners[i]);
                } else {
                    read_window(stencils[i].step, from[i], corners[i]);
                }
                from[i] = settled(from[i] + job.source.group_step);
            }
            if (kLean) prefetch(kPrefetchedChannels);
#pragma unroll
            for (int i = 0; i < Points; ++i) {
                const auto value = [&](int channel) {
                    const float sum = blend<T, Count>(stencils[i], corners[i], channel);
                    zero_if_finite = fmaf(sum, 0, zero_if_finite);
                    return T(sum);
                };
                if (kLean || i * kBlock < ahead) write<Count>(job, to[i], left, value);
                to[i] = settled(to[i] + uint64_t(Count) * job.channel_step);
            }
        } while (!kOneGroup && (left -= Count) > 0);
    }

    __device__ __forceinline__ static void copy(const Job& job, const T* source,
                                                const float (&at)[3], T* to, int left) {
        const Corners nearest = corners_at(job.space, at, true);
        uint32_t offset = 0;  // It may wrap for a point that is outside, and reads nothing.
        for (int axis = 0; axis < 3; ++axis) {
            offset += order == kBricks ? brick_part<T, Count>(job, axis, nearest.first[axis])
                                       : uint32_t(nearest.first[axis]) * job.source.step[axis];
        }
        const T* from = settled(source + (order == kBricks ? swizzled<T, Count>(offset) : offset));
        constexpr int kBatch = kOneGroup ? 1 : 4;
#pragma unroll 1
        do {
            Word words[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; ++i, from = settled(from + job.source.group_step)) {
                if (nearest.inside && i * Count < left)
                    words[i] = *reinterpret_cast<const Word*>(from);
            }
#pragma unroll
            for (int i = 0; i < kBatch; ++i, left -= Count) {
                const auto vector = bit_cast<Vector<T, Count>>(words[i]);
                if (left > 0) write<Count>(job, to, left, [&](int j) { return vector.values[j]; });
                to = settled(to + uint64_t(Count) * job.channel_step);
            }
        } while (kBatch > 1 && left > 0);
    }
};

}  // namespace gs5d
