// What the tuned kernels share: a block's piece of the work, and writing its results.
#pragma once

#include "job.cuh"

namespace gs5d {

// A run of points, in some groups of channels of one item.
struct Tile {
    uint32_t item, begin, end, first_group, groups;

    __device__ __forceinline__ Tile(const Job& job, uint3 place)
        : item(place.z),
          begin(place.x * job.tile_points),
          end(min(begin + job.tile_points, job.points)),
          first_group(place.y * job.share_groups),
          groups(min(job.share_groups, job.source.groups - first_group)) {}

    // For a kernel whose blocks take tiles in turn. It starts at the end, since what was packed
    // last is the likeliest to be in the cache still.
    __device__ __forceinline__ static uint3 place_of(const Job& job, uint32_t number) {
        const auto in_share = job.by_runs(job.tiles - 1 - number);
        const auto in_item = job.by_shares(in_share.quotient);
        return {in_share.remainder, in_item.remainder, in_item.quotient};
    }

    __device__ __forceinline__ const char* grid(const Job& job, uint32_t point) const {
        return grid_at(job, item, 0) + uint64_t(point) * uint32_t(job.grid_steps[1]);
    }

    template <class T>
    __device__ __forceinline__ const T* source(const Job& job) const {
        const Source& source = job.source;
        return static_cast<const T*>(source.data) + item * source.item_step +
               uint64_t(first_group) * source.group_step;
    }

    template <class T>
    __device__ __forceinline__ T* output(const Job& job, uint32_t channel, uint32_t point) const {
        return settled(static_cast<T*>(job.output) + item * job.output_item_step +
                       uint64_t(channel) * job.channel_step + uint64_t(point) * job.point_step);
    }
};

// The next tile that no block has taken. Multiprocessors do not all reach the L2 cache equally
// fast, so equal shares would leave the quick ones idle for a tenth of the time.
__device__ __forceinline__ uint32_t take_tile(const Job& job, uint32_t last) {
    if (!job.tiles_taken) return last + gridDim.x;
    __shared__ uint32_t number;
    __syncthreads();
    if (threadIdx.x == 0) number = gridDim.x + atomicAdd(job.tiles_taken, 1);
    __syncthreads();
    return number;
}

// These write a point's next Count channels, or as many as are `left`: a packed copy may have more.
template <int Count, class T, class Value>
__device__ __forceinline__ void spread(const Job& job, T* target, int left, Value value) {
#pragma unroll
    for (int i = 0; i < Count; ++i, target = settled(target + job.channel_step)) {
        if (i > 0 && i >= left) break;
        write_once(target, value(i));
    }
}

template <int Count, class T, class Value>
__device__ __forceinline__ void write(const Job& job, T* target, int left, Value value) {
    if (Count > 1 && job.writes_vectors) {
        Vector<T, Count> vector;
#pragma unroll
        for (int i = 0; i < Count; ++i) vector.values[i] = value(i);
        write_once(reinterpret_cast<Vector<T, Count>*>(target), vector);
    } else if (Count > 1 && left >= Count) {  // With no tests between them, the sums overlap.
        spread<Count>(job, target, Count, value);
    } else {
        spread<Count>(job, target, left, value);
    }
}

}  // namespace gs5d
