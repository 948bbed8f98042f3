// Step 2: sample a point with few instructions. Indices are 32-bit, and no read has a bounds test.
//
// Where a voxel's channels lie side by side, as they do in a channels-last tensor or a packed copy,
// one instruction reads up to 16 bytes of them.
#pragma once

#include "gather_bricks.cuh"

namespace gs5d {

// How the voxels lie. Where they are adjacent along x, half of the addresses cost nothing.
// Paired ones are adjacent too.
enum Order { kAdjacent, kPaired, kStrided, kBricks };

// The 2×2×2 window of a point. It has six weights for eight voxels, to save registers.
struct Stencil {
    int32_t offset, step[3];
    float sides[2], rows[4];
    bool near;
};

template <Order order, class T, int Count>
__device__ __forceinline__ Stencil stencil(const Job& job, const float (&at)[3]) {
    const Window x = window(job.space, 0, at[0]), y = window(job.space, 1, at[1]),
                 z = window(job.space, 2, at[2]);
    Stencil found{0,
                  {},
                  {x.weight[0], x.weight[1]},
                  {y.weight[0] * z.weight[0], y.weight[1] * z.weight[0], y.weight[0] * z.weight[1],
                   y.weight[1] * z.weight[1]},
                  x.near && y.near && z.near};
    const int32_t first[3] = {x.first, y.first, z.first};
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        if (order == kBricks) {
            const int32_t part = brick_part<T, Count>(job, axis, first[axis]);
            found.step[axis] = brick_part<T, Count>(job, axis, first[axis] + 1) - part;
            found.offset += part;
        } else {
            found.step[axis] = order <= kPaired && axis == 0 ? Count : job.source.step[axis];
            found.offset += first[axis] * found.step[axis];
        }
    }
    return found;
}

template <class T, class Word>
__device__ __forceinline__ void read_window(const int32_t (&step)[3], const T* near,
                                            Word (&corners)[8]) {
    const T* far = settled(near + step[2]);
    const T* rows[4] = {near, near + step[1], far, far + step[1]};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        corners[i] = *reinterpret_cast<const Word*>(settled(rows[i / 2]) + i % 2 * step[0]);
    }
}

// For single halves in rows that start at an even place. The second read of a row is then needed
// only where the window starts at an odd one, which spares the cache half of its look-ups.
template <class T>
__device__ __forceinline__ void read_pairs(const int32_t (&step)[3], const T* near,
                                           uint16_t (&corners)[8]) {
    const bool odd = reinterpret_cast<uintptr_t>(near) & 2;
    const T *even = settled(near - odd), *far = settled(even + step[2]);
    const T* rows[4] = {even, even + step[1], far, far + step[1]};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint32_t* words = reinterpret_cast<const uint32_t*>(settled(rows[i]));
        const uint32_t pair = __funnelshift_r(words[0], odd ? words[1] : 0, odd ? 16 : 0);
        corners[2 * i] = pair, corners[2 * i + 1] = pair >> 16;
    }
}

// One channel of the Count that each corner holds.
template <class T, int Count, class Word>
__device__ __forceinline__ float blend(const Stencil& stencil, const Word (&corners)[8],
                                       int channel) {
    float sides[2] = {}, sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float value = bit_cast<Vector<T, Count>>(corners[i]).values[channel];
        sides[i % 2] = fmaf(stencil.rows[i / 2], value, sides[i % 2]);
        sum = fmaf(stencil.rows[i / 2] * stencil.sides[i % 2], value, sum);
    }
    // The compiler keeps one of the two. Eight weights pay where four channels share them.
    return Count >= 4 ? sum : fmaf(stencil.sides[1], sides[1], stencil.sides[0] * sides[0]);
}

}  // namespace gs5d
