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

// The volume or its packed copy, as the tuned kernels read it: in groups of channels that lie side
// by side. A group is `lanes` Vectors. Steps are in elements, from voxel to voxel or brick to
// brick.
struct Source {
    const void* data;
    int64_t item_step;
    uint32_t group_step, groups;
    Divisor by_lanes;
    int32_t step[3], corner_step[8];
};

struct Job {
    const void *volume, *grid;
    void *output, *workspace;
    int32_t route, nearest, follows_packing, dense_fp32_grid;
    Space space;
    int64_t grid_steps[3], grid_hop;  // In bytes. A hop is as many points as a block has threads.
    int64_t output_item_step;

    // Sampling. Tiles go through the runs of points, for each share of the groups and each item.
    Source source;
    uint32_t channels, points, channel_step, point_step, writes_vectors;
    uint32_t tiles, tile_points, point_bits, share_groups;
    Divisor by_runs, by_shares;
    uint32_t* tiles_taken;  // In the workspace.
    float sweep_step;       // Voxels for each point.
    uint32_t sweep_end;     // The last voxel to prefetch, or 0 for none.

    // Packing. Tiles go through the pieces of a stack of layers, for each stack, group and item.
    uint32_t records, layer_records, pack_tiles;
    Divisor by_bricks, by_pieces, by_stacks, by_groups;

    // Choosing: the step that makes a grid scattered, and where in it to look, in bytes.
    float scattered_rows;
    int64_t probes[8];

    gs5d_problem problem;
    gs5d_layout layout;
};

// Channels that one instruction reads.
template <class T, int Count>
struct alignas(Count * sizeof(T)) Vector {
    T values[Count];
};

// The same bytes as words, which the compiler moves whole.
template <int Bytes>
using Bits = std::conditional_t<
    Bytes == 2, uint16_t,
    std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, uint2, uint4>>>;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

// These mark a value as the first to leave the cache.
template <class T>
__device__ __forceinline__ T read_once(const T* address) {
    return bit_cast<T>(__ldcs(reinterpret_cast<const Bits<sizeof(T)>*>(address)));
}

template <class T>
__device__ __forceinline__ void write_once(T* address, T value) {
    __stcs(reinterpret_cast<Bits<sizeof(T)>*>(address), bit_cast<Bits<sizeof(T)>>(value));
}

// Where a record of a brick really lies, in elements. Each of four bricks in turn has its records
// in another order, so that a row of voxels falls in different banks of the cache.
template <class T, int Count>
__device__ __forceinline__ uint32_t swizzled(uint32_t offset) {
    return offset ^ (offset >> (brick_bits(Count * sizeof(T)) - 1) & 6 * Count);
}

// A point of the grid, as its bits. Converting it would wait for it, so that is left for later.
struct Coordinates {
    uint32_t bits[3];

    template <bool Once = true>
    __device__ __forceinline__ void read(const Job& job, const char* point) {
        const auto read_as = [&](auto word, int64_t step) {
            for (int i = 0; i < 3; ++i) {
                auto* address = reinterpret_cast<const decltype(word)*>(point + i * step);
                bits[i] = Once ? __ldcs(address) : *address;
            }
        };
        if (job.dense_fp32_grid) return read_as(uint32_t(), 4);
        const int64_t step = job.grid_steps[2];
        job.problem.grid_type == GS5D_FP32 ? read_as(uint32_t(), step) : read_as(uint16_t(), step);
    }

    __device__ __forceinline__ void convert(const Job& job, float (&at)[3]) const {
        for (int i = 0; i < 3; ++i) at[i] = __uint_as_float(bits[i]);
        if (job.problem.grid_type == GS5D_FP32) return;
        for (int i = 0; i < 3; ++i) {
            at[i] = job.problem.grid_type == GS5D_FP16 ? float(bit_cast<__half>(uint16_t(bits[i])))
                                                       : __uint_as_float(bits[i] << 16);
        }
    }
};

__device__ __forceinline__ const char* grid_at(const Job& job, uint64_t item, uint64_t point) {
    return static_cast<const char*>(job.grid) + item * job.grid_steps[0] +
           point * job.grid_steps[1];
}

// Hides where a pointer came from, so that each offset from it is one multiply-add. Otherwise the
// compiler takes it apart again, and spends four instructions on every address.
template <class T>
__device__ __forceinline__ T* settled(T* pointer) {
    asm("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// The compiler cannot see through this, so it works a value out again where it would otherwise
// hold it in a register.
__device__ __forceinline__ uint32_t afresh(uint32_t value) {
    asm volatile("" : "+r"(value));
    return value;
}

// From Hopper on, a kernel may start while the one before it is finishing. It has to wait before it
// touches anything that the earlier one may write.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace gs5d
