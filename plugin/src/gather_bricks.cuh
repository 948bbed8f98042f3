// Step 3, second half, for few channels: sample a volume that is packed in bricks.
//
// Only the threads of one instruction can share a request to the cache. So eight threads, each
// with a point of its own, swap addresses until each holds one corner of all eight points. They
// load those, and swap the values back.
#pragma once

#include "pack.cuh"

namespace gs5d {

// Among eight threads, word i of thread j trades places with word j of thread i.
__device__ __forceinline__ void transpose(uint32_t (&words)[8]) {
#pragma unroll
    for (int stage = 0; stage < 3; ++stage) {
        const int bit = 1 << stage;
        const bool upper = threadIdx.x & bit;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (i & bit) continue;
            const uint32_t low = words[i], high = words[i + bit];
            const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
            words[i] = upper ? received : low;
            words[i + bit] = upper ? high : received;
        }
    }
}

template <class L>
struct BrickGather {
    using T = typename L::Element;
    using Vector = typename L::Vector;
    static constexpr int kBlockThreads = kThreads, kPoints = kThreads;
    static constexpr int kBlocksPerSm = L::kRecordBytes == 16 ? 3 : 4;
    static constexpr int kWords = (L::kRecordBytes + 3) / 4;

    __device__ static void run(const Job& job) {
        float next[1][3];
        const auto fetch = [&](uint32_t tile) {
            const auto [item, number] = job.by_gather_tiles(tile);
            read_points(job, item, number * kPoints + threadIdx.x, next);
        };
        fetch(blockIdx.x);
        wait_for_previous_kernel();
#pragma unroll 1
        for (uint32_t tile = blockIdx.x; tile < job.gather_tiles; tile += gridDim.x) {
            float at[3] = {next[0][0], next[0][1], next[0][2]};
            if (tile + gridDim.x < job.gather_tiles) fetch(tile + gridDim.x);
            const auto [item, number] = job.by_gather_tiles(tile);
            sample_at(job, item, number * kPoints + threadIdx.x, at);
        }
    }

    __device__ static void sample_at(const Job& job, uint32_t item, uint32_t point,
                                     float (&at)[3]) {
        locate(job.space, at);
        Neighbours<int32_t> around[3];
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) {
            around[axis] = neighbours<int32_t>(job.space, axis, at[axis], job.nearest);
        }
        uint32_t records[8], words[kWords][8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            records[i] = record_part<L>(job, 0, around[0], i & 1) +
                         record_part<L>(job, 1, around[1], i >> 1 & 1) +
                         record_part<L>(job, 2, around[2], i >> 2);
        }
        const Vector* packed =
            settled(static_cast<const Vector*>(job.workspace) + size_t(item) * job.records);
        const auto read = [&](int32_t record) { return record >= 0 ? packed[record] : Vector{}; };
        T* target = static_cast<T*>(job.output) + size_t(item) * job.channels * job.points + point;
        if (job.nearest) {  // One corner, so there is nothing to share.
            const Vector vector = read(records[0]);
#pragma unroll
            for (int j = 0; j < L::kValues; ++j, target = settled(target + job.points)) {
                if (point < job.points && j < job.channels) write_once(target, vector.values[j]);
            }
            return;
        }

        transpose(records);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const Vector vector = read(records[i]);
            uint32_t bits[kWords] = {};
            memcpy(bits, &vector, sizeof vector);
#pragma unroll
            for (int word = 0; word < kWords; ++word) words[word][i] = bits[word];
        }

#pragma unroll
        for (int word = 0; word < kWords; ++word) {
            constexpr int kInWord = 4 / sizeof(T);
            if (word * kInWord >= job.channels) break;
            transpose(words[word]);
#pragma unroll
            for (int j = 0; j < kInWord; ++j, target = settled(target + job.points)) {
                float sum = 0;
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    T values[kInWord];
                    memcpy(values, &words[word][i], 4);
                    const float row = around[1].weight[i >> 1 & 1] * around[2].weight[i >> 2];
                    sum = fmaf(around[0].weight[i & 1] * row, float(values[j]), sum);
                }
                if (point < job.points && word * kInWord + j < job.channels)
                    write_once(target, T(sum));
            }
        }
    }
};

}  // namespace gs5d
