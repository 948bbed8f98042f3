// What every kernel is given, and the small pieces that they share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "plan.h"

namespace gs5d {

constexpr unsigned kWholeWarp = 0xffffffff;
constexpr int kThreads = 256;

// Division of numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
// The GPU has no integer divider, and its stand-in takes about twenty instructions.
struct Divisor {
    uint32_t value = 1, multiplier = 1, shift = 0;

    Divisor() = default;
    explicit Divisor(int64_t by) : value(uint32_t(by)) {
        while ((uint64_t(1) << shift) < value) ++shift;
        multiplier = uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1);
    }
    struct Result {
        uint32_t quotient, remainder;
    };
    __device__ Result operator()(uint32_t n) const {
        const uint32_t quotient = (__umulhi(n, multiplier) + n) >> shift;
        return {quotient, n - quotient * value};
    }
};

struct Job {
    const void *volume, *grid;
    void *output, *workspace;
    int32_t grid_type, route, nearest;

    // The tuned kernels' sizes. Each is for one item of the batch.
    uint32_t channels, voxels, points;
    int32_t row_step, plane_step;  // 0 along an axis of size 1.
    uint32_t block_channels, prefetched_channels;
    float voxels_a_point;
    uint32_t records, pack_tiles;
    Divisor by_pack_tiles;  // Those of one group.
    Space space;
    uint64_t runs[8];         // Where in the whole grid to look, for choosing a route.
    uint32_t gather_tiles;    // Those of the whole batch.
    Divisor by_gather_tiles;  // Those of one group.
    Divisor by_groups, by_bricks[2];

    gs5d_problem problem;
};

// Calls `use` with the grid as a pointer to its real type. Every thread takes the same branch.
template <class Use>
__device__ __forceinline__ void with_grid(const Job& job, Use use) {
    if (job.grid_type == GS5D_FP32) {
        use(static_cast<const float*>(job.grid));
    } else if (job.grid_type == GS5D_FP16) {
        use(static_cast<const __half*>(job.grid));
    } else {
        use(static_cast<const __nv_bfloat16*>(job.grid));
    }
}

// These mark a value as the first to leave the cache. They go through its bits, because older
// toolkits have no such functions for bf16 before Ampere.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned short>;

template <class T>
__device__ __forceinline__ T read_once(const T* address) {
    const Bits<T> bits = __ldcs(reinterpret_cast<const Bits<T>*>(address));
    T value;
    memcpy(static_cast<void*>(&value), &bits, sizeof value);
    return value;
}

template <class T>
__device__ __forceinline__ void write_once(T* address, T value) {
    Bits<T> bits;
    memcpy(&bits, &value, sizeof bits);
    __stcs(reinterpret_cast<Bits<T>*>(address), bits);
}

// The coordinates of points kThreads apart; the last point stands in for any past the end.
// Marking them as read once helps for one point, and measures slower for several.
template <int Count>
__device__ __forceinline__ void read_points(const Job& job, uint32_t item, uint32_t first,
                                            float (&at)[Count][3]) {
    with_grid(job, [&](auto* grid) {
        grid += 3 * (size_t(item) * job.points);
#pragma unroll
        for (int i = 0; i < Count; ++i) {
            auto* point = grid + 3 * size_t(min(first + i * kThreads, job.points - 1));
#pragma unroll
            for (int axis = 0; axis < 3; ++axis) {
                at[i][axis] = Count > 1 ? point[axis] : read_once(point + axis);
            }
        }
    });
}

// Hides where a pointer came from, so that each offset from it is one multiply-add. Otherwise the
// compiler takes it apart again, and spends four instructions on every address.
template <class T>
__device__ __forceinline__ T* settled(T* pointer) {
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// From Hopper on, a kernel may start while the one before it is finishing. It calls this before it
// touches anything that the earlier one may write. The next kernel may start only after that, so
// a kernel never overlaps any but its neighbours.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace gs5d
