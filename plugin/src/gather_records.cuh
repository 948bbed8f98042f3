// Step 3, second half, for many channels: sample a volume that is packed in long records.
//
// A team of eight threads works on each point, 16 bytes a thread. They split a record among them,
// and if it is shorter than 128 bytes, the corners too. The results then turn in shared memory, so
// that a warp writes along the points of one channel.
#pragma once

#include "pack.cuh"

namespace gs5d {

// Each of Split threads holds a part of Split sums. Afterwards sums[0] is the whole of the sum
// with the thread's own number. Halving what is kept at each step takes Split - 1 shuffles.
template <int Half, int Lanes, int Split, int Values>
__device__ __forceinline__ void add_across_threads(float (&sums)[Split][Values], int part) {
    if constexpr (Half > 0) {
#pragma unroll
        for (int i = 0; i < Half; ++i) {
#pragma unroll
            for (int j = 0; j < Values; ++j) {
                const float low = sums[i][j], high = sums[i + Half][j];
                const float kept = part & Half ? high : low, sent = part & Half ? low : high;
                sums[i][j] = kept + __shfl_xor_sync(kWholeWarp, sent, Half * Lanes);
            }
        }
        add_across_threads<Half / 2, Lanes>(sums, part);
    }
}

template <class L>
struct RecordGather {
    using T = typename L::Element;
    using Vector = typename L::Vector;
    static constexpr int kBlockThreads = 128;
    static constexpr int kBlocksPerSm = L::kValues > 4 || L::kLanes == 2 ? 6 : 7;  // For registers.
    static constexpr int kSplit = 8 / L::kLanes;  // Threads that share out one point's corners.
    // A team takes kSplit points in a round, so that every thread has eight loads in flight.
    static constexpr int kRoundPoints = kBlockThreads / 8 * kSplit;
    static constexpr int kPoints = kRoundPoints < 32 ? 32 : kRoundPoints;  // For whole-line writes.
    // For coordinates and for writing, a thread is a column (a point) of a row (axes, or channels).
    static constexpr int kRows = kBlockThreads / kPoints, kAxes = (3 + kRows - 1) / kRows;

    struct alignas(8) Tap {
        int32_t record_part;
        float weight;
    };
    struct alignas(16) Taps {
        Tap sides[2];
    };
    struct Shared {
        Taps taps[3][kPoints];
        float results[L::kChannels][kPoints + 1];  // The spare column avoids bank conflicts.
    };

    __device__ static void run(const Job& job) {
        __shared__ Shared shared;
        job.nearest ? run_tiles<true>(job, shared) : run_tiles<false>(job, shared);
    }

    template <bool Nearest>
    __device__ static void run_tiles(const Job& job, Shared& shared) {
        const int column = threadIdx.x % kPoints, row = threadIdx.x / kPoints;
        float next[kAxes];
        const auto fetch = [&](uint32_t tile) {
            const auto [slab, number] = job.by_gather_tiles(tile);
            const size_t point = size_t(job.by_groups(slab).quotient) * job.points +
                                 min(number * kPoints + column, job.points - 1);
            with_grid(job, [&](auto* grid) {
#pragma unroll
                for (int i = 0; i < kAxes; ++i) next[i] = grid[3 * point + min(i * kRows + row, 2)];
            });
        };
        fetch(blockIdx.x);
#pragma unroll 1
        for (uint32_t tile = blockIdx.x; tile < job.gather_tiles; tile += gridDim.x) {
#pragma unroll
            for (int i = 0; i < kAxes; ++i) {
                const int axis = i * kRows + row;
                if (axis < 3) shared.taps[axis][column] = taps_along(job, axis, next[i]);
            }
            if (tile + gridDim.x < job.gather_tiles) fetch(tile + gridDim.x);
            __syncthreads();
            if (tile == blockIdx.x) wait_for_previous_kernel();

            const auto [slab, number] = job.by_gather_tiles(tile);
            const Vector* packed =
                settled(static_cast<const Vector*>(job.workspace) +
                        size_t(slab) * job.records * L::kLanes + threadIdx.x % L::kLanes);
#pragma unroll 1
            for (int first = threadIdx.x / 8 * kSplit; first < kPoints; first += kRoundPoints) {
                if (Nearest) {
                    copy_round(packed, first, shared);
                } else {
                    sample_round(packed, first, shared);
                }
            }
            __syncthreads();

            const auto [item, group] = job.by_groups(slab);
            const uint32_t point = number * kPoints + column, channel = group * L::kChannels + row;
            const int channels_left = point < job.points ? int(job.channels - channel) : 0;
            T* target = settled(static_cast<T*>(job.output) +
                                (size_t(item) * job.channels + channel) * job.points + point);
            T values[L::kChannels / kRows];
#pragma unroll
            for (int i = 0; i < L::kChannels; i += kRows) {
                values[i / kRows] = T(shared.results[row + i][column]);
            }
            if (channels_left > L::kChannels - kRows) {  // The usual case, with no tests.
                write(job, target, values, L::kChannels);
            } else {
                write(job, target, values, channels_left);
            }
        }
    }

    template <int Count>
    __device__ static void write(const Job& job, T* target, const T (&values)[Count], int left) {
#pragma unroll
        for (int i = 0; i < Count; ++i, target = settled(target + size_t(kRows) * job.points)) {
            if (i * kRows < left) *target = values[i];
        }
    }

    __device__ static Taps taps_along(const Job& job, int axis, float coordinate) {
        float at[1] = {coordinate};
        locate(job.space, at, axis);
        const auto around = neighbours<int32_t>(job.space, axis, at[0], job.nearest);
        return {{{record_part<L>(job, axis, around, 0), around.weight[0]},
                 {record_part<L>(job, axis, around, 1), around.weight[1]}}};
    }

    // With one corner to read, the threads that would share out a point take one point each.
    __device__ static void copy_round(const Vector* packed, int first, Shared& shared) {
        const int point = first + threadIdx.x % 8 / L::kLanes, lane = threadIdx.x % L::kLanes;
        int32_t record = 0;
#pragma unroll
        for (int axis = 0; axis < 3; ++axis)
            record += shared.taps[axis][point].sides[0].record_part;
        const Vector vector = record >= 0 ? packed[int64_t(record) * L::kLanes] : Vector{};
#pragma unroll
        for (int j = 0; j < L::kValues; ++j) {
            shared.results[lane * L::kValues + j][point] = float(vector.values[j]);
        }
    }

    __device__ static void sample_round(const Vector* packed, int first, Shared& shared) {
        const int part = threadIdx.x % 8 / L::kLanes, lane = threadIdx.x % L::kLanes;
        Vector vectors[8];
        float weights[8], sums[kSplit][L::kValues] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int point = first + i / L::kLanes, corner = i % L::kLanes * kSplit + part;
            const Tap x = shared.taps[0][point].sides[corner & 1],
                      y = shared.taps[1][point].sides[corner >> 1 & 1],
                      z = shared.taps[2][point].sides[corner >> 2];
            const int32_t record = x.record_part + y.record_part + z.record_part;
            weights[i] = x.weight * (y.weight * z.weight);
            vectors[i] = record >= 0 ? packed[int64_t(record) * L::kLanes] : Vector{};
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
#pragma unroll
            for (int j = 0; j < L::kValues; ++j) {
                float& sum = sums[i / L::kLanes][j];
                sum = fmaf(weights[i], float(vectors[i].values[j]), sum);
            }
        }
        add_across_threads<kSplit / 2, L::kLanes>(sums, part);
#pragma unroll
        for (int j = 0; j < L::kValues; ++j) {
            shared.results[lane * L::kValues + j][first + part] = sums[0][j];
        }
    }
};

}  // namespace gs5d
