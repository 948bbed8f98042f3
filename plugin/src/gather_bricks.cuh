// Step 3, second half, for few channels: sample a volume that is packed in bricks.
//
// Only the threads of one instruction can share a request to the cache. So eight threads, each
// with a point of its own, swap addresses until each holds one corner of all eight points. They
// load those, and swap the values back.
#pragma once

#include "job.cuh"

namespace gs5d {

// One axis's part of a voxel's offset. Those of the three axes add up to it.
template <class T, int Count>
__device__ __forceinline__ uint32_t brick_part(const Job& job, int axis, uint32_t voxel) {
    const int bits = brick_bits(Count * sizeof(T), axis);
    const uint32_t within = spread_bits(voxel & ((1 << bits) - 1));
    return (voxel >> bits) * job.source.step[axis] + (within << axis) * Count;
}

// Whether most of a warp's points are far from the one before. If not, they share lines anyway.
__device__ __forceinline__ bool is_scattered(const float (&at)[3]) {
    const float along = at[0] + at[1] + at[2];
    const bool jumps = fabsf(along - __shfl_up_sync(kWholeWarp, along, 1)) > 8;
    return __popc(__ballot_sync(kWholeWarp, jumps)) > 16;
}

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

// A point's eight corners. `first` is the offset of one, and `step` leads from it to the others.
template <int Count, class T, class Word>
__device__ __forceinline__ void read_bricks(const Job& job, const T* source, uint32_t first,
                                            const int32_t (&step)[3], bool together,
                                            Word (&corners)[8]) {
    uint32_t offsets[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        offsets[i] = swizzled<T, Count>(first + (i & 1) * step[0] + (i >> 1 & 1) * step[1] +
                                        (i >> 2) * step[2]);
    }
    if (together) transpose(offsets);
#pragma unroll
    for (int i = 0; i < 8; ++i) corners[i] = *reinterpret_cast<const Word*>(source + offsets[i]);
    if (!together) return;
#pragma unroll
    for (int byte = 0; byte < sizeof(Word); byte += 4) {
        if (byte && byte >= job.channels * sizeof(T)) break;
        constexpr int kPart = sizeof(Word) < 4 ? sizeof(Word) : 4;
        uint32_t words[8] = {};
        for (int i = 0; i < 8; ++i)
            memcpy(&words[i], reinterpret_cast<char*>(&corners[i]) + byte, kPart);
        transpose(words);
        for (int i = 0; i < 8; ++i)
            memcpy(reinterpret_cast<char*>(&corners[i]) + byte, &words[i], kPart);
    }
}

}  // namespace gs5d
