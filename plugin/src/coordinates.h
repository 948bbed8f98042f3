// From a grid's coordinates to voxels and weights. It compiles for the host too, for the tests.
// Axis 0 is x, along the volume's width.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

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
    float second_voxel[3];  // How far it is from a window's first: 1, or inf if there is none.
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

// Turns coordinates into positions in voxels, rounded as torch's CUDA kernel rounds them. With
// zeros for padding a position may be anything, NaN included.
GS5D_SHARED void locate(const Space& space, float (&at)[3]) {
    for (int i = 0; i < 3; ++i) at[i] = fmaf(at[i] + 1, space.scale[i], space.shift);
    if (space.padding == GS5D_ZEROS) return;
    if (space.padding == GS5D_REFLECTION) {
        for (int i = 0; i < 3; ++i) {  // The distance to the nearest image of the low edge.
            const float x = at[i] - space.shift;
            const float periods = rintf(x * space.inverse_period[i]);
            at[i] = fabsf(fmaf(-periods, 4 * space.scale[i], x)) + space.shift;
        }
    }
    for (int i = 0; i < 3; ++i) at[i] = fminf(fmaxf(at[i], 0.f), space.last_voxel[i]);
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
    if (nearest) x = rintf(x);                     // Ties go to even.
    using Unsigned = std::make_unsigned_t<Index>;  // As which a negative index is too large.
    const Index first = Index(floorf(x));
    const Unsigned size = Unsigned(space.size[axis]);
    const float fraction = x - float(first);
    return {first,
            {Unsigned(first) < size, !nearest && Unsigned(first + 1) < size},
            {1 - fraction, fraction}};
}

// The 2×2×2 voxels around a point. Bit i of `inside` says whether corner i is one to read.
struct Corners {
    int32_t first[3];
    float fraction[3];
    uint32_t inside;
};

GS5D_SHARED Corners corners_at(const Space& space, const float (&at)[3], bool nearest) {
    Corners found{{}, {}, 0xff};
    for (int axis = 0; axis < 3; ++axis) {
        const auto around = neighbours<int32_t>(space, axis, at[axis], nearest);
        const uint32_t low_corners = axis == 0 ? 0x55 : axis == 1 ? 0x33 : 0x0f;
        if (!around.inside[0]) found.inside &= ~low_corners;
        if (!around.inside[1]) found.inside &= low_corners;
        found.first[axis] = around.first;
        found.fraction[axis] = around.weight[1];
    }
    return found;
}

// Two voxels that can both be read, with a weight of 0 for one that is no neighbour. That spares
// a loop every bounds test, but 0 times a voxel of NaN or inf is NaN: the caller must check.
struct Window {
    int32_t first;
    float weight[2];
    bool near;  // If not, neither is a neighbour.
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
    return {first,
            {tent(distance), tent(distance - space.second_voxel[axis])},
            fabsf(distance - 0.5f) <= 1.5f};
}

// One output value, straight from the definition. `read` takes a voxel's x, y and z.
template <class Read>
GS5D_SHARED float sample(const Neighbours<int64_t> (&at)[3], Read read) {
    float sum = 0;
    for (int corner = 0; corner < 8; ++corner) {
        const int i = corner & 1, j = corner >> 1 & 1, k = corner >> 2;
        if (at[0].inside[i] && at[1].inside[j] && at[2].inside[k]) {
            const float weight = at[0].weight[i] * (at[1].weight[j] * at[2].weight[k]);
            sum = fmaf(weight, read(at[0].first + i, at[1].first + j, at[2].first + k), sum);
        }
    }
    return sum;
}

}  // namespace gs5d
