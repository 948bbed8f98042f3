// Step 3, first half: copy the volume into the workspace as records. plan.h describes the layout.
#pragma once

#include "job.cuh"

namespace gs5d {

// A record is Lanes Vectors of Count channels. A thread fills one Vector, at the same place in each
// of Layers layers, so that it has several reads in flight.
template <class T, int Count, int Lanes, bool HasBricks, int Layers>
struct Pack {
    using Word = Bits<Count * sizeof(T)>;
    static constexpr int kBrickWords = HasBricks ? 1 << brick_bits(sizeof(Word)) : Lanes;
    // A block's part of a layer is a piece, of this many records or bricks.
    static constexpr int kRecords = kThreads / Lanes, kBricks = kThreads / kBrickWords;
    static constexpr int kLayers = Layers;

    __device__ static constexpr int bits(int axis) {
        return HasBricks ? brick_bits(sizeof(Word), axis) : 0;
    }

    // The blocks, however they are arranged, take tiles in turn.
    __device__ __forceinline__ static void run(const Job& job) {
#pragma unroll 1
        for (uint32_t tile = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
             tile < job.pack_tiles; tile += gridDim.x * gridDim.y * gridDim.z) {
            run_tile<false>(job, tile);
        }
    }

    // `Waits` if the kernel has not yet waited for the one before it.
    template <bool Waits>
    __device__ __forceinline__ static void run_tile(const Job& job, uint32_t tile) {
        const auto [stack, piece] = job.by_pieces(tile);
        const auto [slab, layers] = job.by_stacks(stack);
        const auto [item, group] = job.by_groups(slab);
        // A warp reads along x, in one channel. `slot` is where its Vector belongs in the piece.
        uint32_t rest = threadIdx.x, within[3];
        const auto take = [&](uint32_t count) {
            const uint32_t taken = rest % count;
            return rest /= count, taken;
        };
        within[0] = take(1 << bits(0));
        const uint32_t brick = take(kBricks);
        within[1] = take(1 << bits(1)), within[2] = take(1 << bits(2));
        const uint32_t lane = Lanes > 1 ? rest : 0;
        const auto [brick_y, brick_x] = job.by_bricks(piece * kBricks + brick);
        uint32_t at[3] = {brick_x, brick_y, layers * Layers}, slot = lane;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            at[axis] = at[axis] << bits(axis) | within[axis];
            slot |= spread_bits(within[axis]) << axis;
        }
        const int64_t* strides = job.layout.volume_strides;
        const auto offset = [&](int axis, uint32_t voxel) {  // Padding repeats the edge.
            return min(voxel, uint32_t(job.space.size[axis]) - 1) * uint32_t(strides[4 - axis]);
        };
        const uint32_t channel = (group * Lanes + lane) * Count;
        const int left = job.channels - channel;
        const T* volume = settled(static_cast<const T*>(job.volume) + item * strides[0] +
                                  channel * strides[1] + (offset(0, at[0]) + offset(1, at[1])));
        const uint32_t first = layers * Layers * job.layer_records + piece * kRecords;
        Word* target =
            settled(static_cast<Word*>(job.workspace) + size_t(slab) * job.records * Lanes);
        if (Waits) wait_for_previous_kernel(), let_next_kernel_start();

        Vector<T, Count> vectors[Layers] = {};
#pragma unroll
        for (int i = 0; i < Layers; ++i) {
            const T* source = settled(volume + offset(2, at[2] + (i << bits(2))));
#pragma unroll
            for (int j = 0; j < Count; ++j, source = settled(source + strides[1])) {
                if (j < left) vectors[i].values[j] = Lanes > 1 ? *source : read_once(source);
            }
        }
        // It writes whole bricks. The spare columns avoid bank conflicts.
        const bool in_layer = piece * kRecords + threadIdx.x / Lanes < job.layer_records;
#pragma unroll
        for (int i = 0; i < Layers; ++i) {
            Word word = bit_cast<Word>(vectors[i]);
            if constexpr (kBrickWords > 1) {
                __shared__ Word turned[kBricks][kBrickWords + 1 + HasBricks];
                turned[brick][slot] = word;
                __syncthreads();
                word = turned[threadIdx.x / kBrickWords][threadIdx.x % kBrickWords];
                if (!Waits || i + 1 < Layers) __syncthreads();
            }
            const uint32_t record = first + i * job.layer_records,
                           index = record * Lanes + threadIdx.x;
            if (in_layer && record < job.records) {
                target[HasBricks ? swizzled<T, Count>(index * Count) / Count : index] = word;
            }
        }
    }
};

}  // namespace gs5d
