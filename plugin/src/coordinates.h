// From a grid's coordinates to voxels and weights. It compiles for the host too, for the tests.
// Axis 0 is x, along the volume's width.
#pragma once

#include <cmath>
#include <cstdint>

#include "grid_sample_5d.h"

#ifdef __CUDACC__
#define GS5D_SHARED __host__ __device__ __forceinline__
#else
#define GS5D_SHARED inline
#endif

namespace gs5d {

// The volume's axes, with the padding and the corner convention worked into numbers.
struct Space {
    int32_t padding;
    float scale[3], shift;
    int32_t last_window[3];
    float
        second_voxel[3];  // How far a window's second voxel is from its first: 1, or inf for none.
    float last_voxel[3], inverse_period[3];
    int64_t size[3];
};

inline Space space_of(const gs5d_problem& p) {
    Space space{};
    space.padding = p.padding;
    space.shift = p.align_corners ? 0.f : -0.5f;
    const int64_t sizes[3] = {p.width, p.height, p.depth};
    for (int axis = 0; axis < 3; ++axis) {
        const int64_t size = space.size[axis] = sizes[axis];
        const float span = float(p.align_corners ? size - 1 : size);
        space.scale[axis] = span / 2;
        space.last_window[axis] = size > 2 ? int32_t(size - 2) : 0;
        space.second_voxel[axis] = size > 1 ? 1.f : INFINITY;
        space.last_voxel[axis] = float(size - 1);
        space.inverse_period[axis] = span > 0 ? 1 / (2 * span) : 0.f;
    }
    return space;
}

// Turns the coordinates of axes `first` onwards into positions in voxels, rounded as torch's CUDA
// kernel rounds them. With zeros for padding a position may be anything, NaN included.
template <int Count>
GS5D_SHARED void locate(const Space& space, float (&at)[Count], int first = 0) {
    for (int i = 0; i < Count; ++i) at[i] = fmaf(at[i] + 1, space.scale[first + i], space.shift);
    if (space.padding == GS5D_ZEROS) return;
    if (space.padding == GS5D_REFLECTION) {
        for (int i = 0; i < Count; ++i) {  // The distance to the nearest image of the low edge.
            const float x = at[i] - space.shift;
            const float periods = rintf(x * space.inverse_period[first + i]);
            at[i] = fabsf(fmaf(-periods, 4 * space.scale[first + i], x)) + space.shift;
        }
    }
    for (int i = 0; i < Count; ++i) at[i] = fminf(fmaxf(at[i], 0.f), space.last_voxel[first + i]);
}

// The two voxels around a position. One that is not `inside` must not be read.
template <class Index>
struct Neighbours {
    Index first;
    bool inside[2];
    float weight[2];
};

// Index is int64_t, or int32_t for an axis of less than 2^30 voxels.
template <class Index>
GS5D_SHARED Neighbours<Index> neighbours(const Space& space, int axis, float x, bool nearest) {
    // fmaxf drops a NaN, so this also puts every wild position safely outside.
    x = fminf(fmaxf(x, -2.f), sizeof(Index) == 4 ? 0x1p30f : 0x1p62f);
    if (nearest) x = rintf(x);  // Ties go to even.
    const float whole = floorf(x), fraction = x - whole;
    const Index first = Index(whole), size = Index(space.size[axis]);
    return {first,
            {first >= 0 && first < size, !nearest && first >= -1 && first + 1 < size},
            {1 - fraction, fraction}};
}

// Two voxels that can both be read, with a weight of 0 for one that is no neighbour. That spares
// a loop every bounds test, but 0 times a voxel of NaN or inf is NaN: the caller must check.
struct Window {
    int32_t first;
    float weight[2];
};

// The GPU's instructions saturate by themselves, and take a NaN for 0.
#ifdef __CUDA_ARCH__
GS5D_SHARED float tent(float distance) { return __saturatef(1 - fabsf(distance)); }
GS5D_SHARED uint32_t whole_part(float x) { return __float2uint_rz(x); }
#else
GS5D_SHARED float tent(float distance) { return fmaxf(1 - fabsf(distance), 0.f); }
GS5D_SHARED uint32_t whole_part(float x) { return uint32_t(fminf(fmaxf(x, 0.f), 0x1p31f)); }
#endif

GS5D_SHARED Window window(const Space& space, int axis, float x) {
    const uint32_t whole = whole_part(x), last = space.last_window[axis];
    const int32_t first = whole < last ? whole : last;
    const float distance = x - float(first);
    return {first, {tent(distance), tent(distance - space.second_voxel[axis])}};
}

// One output value, straight from the definition. `read` takes an index into the channel.
template <class Read>
GS5D_SHARED float sample(const Space& space, const Neighbours<int64_t> (&at)[3], Read read) {
    float sum = 0;
    for (int corner = 0; corner < 8; ++corner) {
        const int i = corner & 1, j = corner >> 1 & 1, k = corner >> 2;
        if (at[0].inside[i] && at[1].inside[j] && at[2].inside[k]) {
            const int64_t row = (at[2].first + k) * space.size[1] + at[1].first + j;
            const float weight = at[0].weight[i] * (at[1].weight[j] * at[2].weight[k]);
            sum = fmaf(weight, read(row * space.size[0] + at[0].first + i), sum);
        }
    }
    return sum;
}

}  // namespace gs5d
