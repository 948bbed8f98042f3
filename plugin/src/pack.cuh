// Step 3, first half: copy the volume into the workspace as records. plan.h describes the layout.
#pragma once

#include "job.cuh"

namespace gs5d {

// A record is read by kLanes threads, each taking one Vector of up to 16 bytes.
template <class T, int RecordBytes>
struct Layout {
    using Element = T;
    static constexpr int kRecordBytes = RecordBytes;
    static constexpr int kBrickBits = brick_bits(RecordBytes);
    static constexpr int kVectorBytes = RecordBytes < 16 ? RecordBytes : 16;
    static constexpr int kLanes = RecordBytes / kVectorBytes;
    static constexpr int kValues = kVectorBytes / sizeof(T);
    static constexpr int kChannels = kLanes * kValues;
    struct alignas(kVectorBytes) Vector {
        T values[kValues];
    };

    // Enough vectors a thread to keep the memory busy.
    static constexpr int kPackVectors = RecordBytes > 4 ? 1 : 8;
    static constexpr int kPackRecords = kPackVectors * kThreads / kLanes;
};

// The voxel that a record holds. A brick's overhang repeats the edge, and is never read back.
template <class L>
__device__ __forceinline__ uint32_t voxel_of(const Job& job, uint32_t record) {
    if (L::kBrickBits == 0) return record;
    const auto [row, brick_x] = job.by_bricks[0](record >> L::kBrickBits);
    const auto [brick_z, brick_y] = job.by_bricks[1](row);
    uint32_t at[3] = {brick_x, brick_y, brick_z};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const int bits = brick_bits(L::kRecordBytes, axis);
        at[axis] =
            at[axis] << bits | (record >> axis & 1) | (bits > 1 ? record >> (axis + 2) & 2 : 0);
        at[axis] = min(at[axis], uint32_t(job.space.size[axis]) - 1);
    }
    return at[2] * job.plane_step + at[1] * job.row_step + at[0];
}

// One axis's part of a record's number, for the two neighbours of a position. The parts of three
// axes add up to a record, or to less than 0 if any neighbour is outside the volume.
template <class L>
__device__ __forceinline__ int32_t record_part(const Job& job, int axis,
                                               const Neighbours<int32_t>& around, int side) {
    const int bits = brick_bits(L::kRecordBytes, axis);
    const uint32_t voxel = around.first + side;
    const uint32_t bricks =
        (axis > 0 ? job.by_bricks[0].value : 1) * (axis > 1 ? job.by_bricks[1].value : 1);
    const uint32_t within = (bits > 0 ? voxel & 1 : 0) | (bits > 1 ? (voxel & 2) << 2 : 0);
    const uint32_t part = ((voxel >> bits) * bricks << L::kBrickBits) + (within << axis);
    return around.inside[side] ? int32_t(part) : -kRecordLimit;
}

// kPackRecords records of one group. `Waits` if the kernel has not yet waited for the last one.
template <class L, bool Waits>
__device__ __forceinline__ void pack_tile(const Job& job, uint32_t group, uint32_t number) {
    using T = typename L::Element;
    using Vector = typename L::Vector;
    constexpr int kRow = kThreads / L::kLanes;
    const int lane = L::kLanes > 1 ? threadIdx.x / kRow : 0, column = threadIdx.x % kRow;
    const uint32_t first = number * L::kPackRecords;
    const uint32_t channel = group * L::kChannels + lane * L::kValues;
    const int channels_left = int(job.channels - channel);
    const T* volume = settled(static_cast<const T*>(job.volume) +
                              (size_t(blockIdx.z) * job.channels + channel) * job.voxels);
    const size_t slab = blockIdx.z * job.by_groups.value + group;
    Vector* target = settled(static_cast<Vector*>(job.workspace) +
                             (slab * job.records + first) * L::kLanes + threadIdx.x);
    if (Waits) wait_for_previous_kernel();

    // A warp reads along the voxels of a channel ...
    Vector vectors[L::kPackVectors] = {};
#pragma unroll
    for (int i = 0; i < L::kPackVectors; ++i) {
        const uint32_t record = min(first + i * kRow + column, job.records - 1);
        const T* source = settled(volume + voxel_of<L>(job, record));
#pragma unroll
        for (int j = 0; j < L::kValues; ++j, source = settled(source + job.voxels)) {
            if (j < channels_left)
                vectors[i].values[j] = L::kLanes > 1 ? *source : read_once(source);
        }
    }
    // ... and writes along the channels of a voxel. The spare column avoids bank conflicts.
    if constexpr (L::kLanes > 1) {
        __shared__ Vector turned[L::kPackRecords][L::kLanes + 1];
#pragma unroll
        for (int i = 0; i < L::kPackVectors; ++i) turned[i * kRow + column][lane] = vectors[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < L::kPackVectors; ++i) {
            vectors[i] = turned[i * kRow + threadIdx.x / L::kLanes][threadIdx.x % L::kLanes];
        }
    }
#pragma unroll
    for (int i = 0; i < L::kPackVectors; ++i) {
        if (first + i * kRow + threadIdx.x / L::kLanes < job.records)
            target[i * kThreads] = vectors[i];
    }
}

// The blocks of an item, however they are arranged, take its tiles in turn.
template <class L>
__device__ __forceinline__ void pack(const Job& job) {
#pragma unroll 1
    for (uint32_t tile = blockIdx.y * gridDim.x + blockIdx.x; tile < job.pack_tiles;) {
        const auto [group, number] = job.by_pack_tiles(tile);
        pack_tile<L, false>(job, group, number);
        tile += gridDim.x * gridDim.y;
        if (L::kLanes > 1 && tile < job.pack_tiles) __syncthreads();
    }
}

}  // namespace gs5d
