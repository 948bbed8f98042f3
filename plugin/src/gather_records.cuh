// Step 3, second half, for many channels: sample a volume in which they lie side by side. That is
// a packed copy, or a channels-last tensor.
//
// A team of threads works on each point, and splits a voxel's record among them, so that one
// request to the cache serves them all. Unless the output is channels-last too, the results then
// turn in shared memory, so that a warp writes along the points of one channel.
#pragma once

#include "tile.cuh"

namespace gs5d {

// The weighted sum of corners, of which any that is outside holds 0.
template <class T, int Count, class Word, int Corners>
__device__ __forceinline__ Vector<T, Count> weigh(const Word (&corners)[Corners],
                                                  const float (&fraction)[3]) {
    float sums[Count] = {};
#pragma unroll
    for (int i = Corners - 1; i >= 0; --i) {
        const auto side = [&](int axis) {
            return i >> axis & 1 ? fraction[axis] : 1 - fraction[axis];
        };
        const float weight = side(0) * (side(1) * side(2));
        const auto corner = bit_cast<Vector<T, Count>>(corners[i]);
#pragma unroll
        for (int j = 0; j < Count; ++j) sums[j] = fmaf(weight, float(corner.values[j]), sums[j]);
    }
    Vector<T, Count> result;
#pragma unroll
    for (int j = 0; j < Count; ++j) result.values[j] = T(sums[j]);
    return result;
}

template <class T, int Count, bool Turns>
struct RecordGather {
    static constexpr int kBlock = 128, kBlocksPerSm = Count == 8 ? 7 : 8;
    static constexpr bool kNumbered = true;
    using Result = Vector<T, Count>;
    using Word = Bits<sizeof(Result)>;

    // What the block needs to know of its tile. Channels and points are counted from its first.
    struct alignas(16) Heading {
        const T* records;
        T* output;
        int channels, points;
    };
    // What a team needs to know of its point, beside which of its corners are inside.
    struct alignas(16) Brief {
        float fraction[3];
        int32_t offset;
    };

    // The results lie a channel to a row. A spare Word after each lane's rows avoids bank
    // conflicts.
    __host__ __device__ static int lane_pitch(int points) { return (points + 1) * Count; }
    static size_t shared_bytes(int points, int lanes) {
        return points * (sizeof(Brief) + 4) + Turns * lanes * lane_pitch(points) * sizeof(T);
    }

    // One thread's Vector of each corner of a point.
    template <int Corners>
    __device__ __forceinline__ static Result sample_round(const Job& job, const T* records,
                                                          const Brief& brief, uint32_t inside) {
        const T* first = settled(records + brief.offset);
        Word corners[Corners] = {};
#pragma unroll
        for (int i = 0; i < Corners; ++i) {
            const T* corner = settled(first + (i ? job.source.corner_step[i] : 0));
            if (inside >> i & 1) corners[i] = *reinterpret_cast<const Word*>(corner);
        }
        __syncwarp();  // Or the compiler waits for some of those reads before it makes the rest.
        const Brief again = brief;
        return weigh<T, Count>(corners, again.fraction);
    }

    __device__ __forceinline__ static void run(const Job& job) {
        __shared__ Heading headings[2];
        extern __shared__ uint4 shared[];
        const int points = job.tile_points;
        Brief* briefs = reinterpret_cast<Brief*>(shared);
        uint32_t* insides = reinterpret_cast<uint32_t*>(briefs + points);
        T* results = reinterpret_cast<T*>(insides + points);
        Coordinates next{};
        const auto fetch = [&](uint32_t number, Heading& heading) {
            if (threadIdx.x >= points || number >= job.tiles) return;
            const Tile tile(job, Tile::place_of(job, number));
            next.read(job, tile.grid(job, min(tile.begin + threadIdx.x, job.points - 1)));
            if (threadIdx.x > 0) return;
            const uint32_t width = job.source.by_lanes.value * Count,
                           channel = tile.first_group * width;
            heading = {tile.source<T>(job), tile.output<T>(job, channel, tile.begin),
                       int(min(width, job.channels - channel)), int(tile.end - tile.begin)};
        };
        fetch(blockIdx.x, headings[0]);
#pragma unroll 1
        for (uint32_t number = blockIdx.x, side = 0; number < job.tiles;
             number += gridDim.x, side ^= 1) {
            uint32_t inside = 0;
            if (threadIdx.x < points)
                insides[threadIdx.x] = inside = brief(job, next, briefs[threadIdx.x]);
            const bool samples = __syncthreads_or(inside);
            fetch(number + gridDim.x, headings[side ^ 1]);
            if (number == blockIdx.x) wait_for_previous_kernel();
            if (samples || !Turns)
                sample_tile(job, headings[side], briefs, insides, results, samples);
            if (samples) __syncthreads();
            if (!Turns) continue;
            job.writes_vectors ? write_turned<Count>(job, headings[side], results, samples)
                               : write_turned<1>(job, headings[side], results, samples);
        }
    }

    // Returns which of the point's corners are inside.
    __device__ __forceinline__ static uint32_t brief(const Job& job, const Coordinates& point,
                                                     Brief& found) {
        float at[3];
        point.convert(job, at), locate(job.space, at);
        const Corners c = corners_at(job.space, at, job.nearest);
        uint32_t offset = 0;  // It may wrap for a point that is far outside, and reads nothing.
        for (int i = 0; i < 3; ++i) offset += uint32_t(c.first[i]) * job.source.step[i];
        found = {{c.fraction[0], c.fraction[1], c.fraction[2]}, int32_t(offset)};
        return c.inside;
    }

    // Unless it `samples`, every point of the tile is outside the volume.
    __device__ __forceinline__ static void sample_tile(const Job& job, const Heading& tile,
                                                       const Brief* briefs, const uint32_t* insides,
                                                       T* results, bool samples) {
        const int parts = job.tile_points * job.source.by_lanes.value;
#pragma unroll 1
        for (int part = threadIdx.x; part < parts; part += kBlock) {
            const auto [point, lane] = job.source.by_lanes(part);
            const int channel = lane * Count, left = tile.channels - channel;
            Result result{};
            if (Turns || samples) {
                const uint32_t inside = left > 0 ? insides[point] : 0;
                const T* records = settled(tile.records) + channel;
                result = __any_sync(kWholeWarp, inside > 1)
                             ? sample_round<8>(job, records, briefs[point], inside)
                             : sample_round<1>(job, records, briefs[point], inside);
            }
            if (Turns) {
                T* row = results + lane * lane_pitch(job.tile_points) + point;
#pragma unroll
                for (int i = 0; i < Count; ++i) row[i * job.tile_points] = result.values[i];
            } else if (point < tile.points && left > 0) {
                T* target = settled(tile.output + (point * job.point_step + channel));
                write<Count>(job, target, left, [&](int i) { return result.values[i]; });
            }
        }
    }

    // A thread writes the same Width points in one channel after another.
    template <int Width>
    __device__ __forceinline__ static void write_turned(const Job& job, const Heading& tile,
                                                        const T* results, bool sampled) {
        using Piece = Bits<Width * sizeof(T)>;
        const uint32_t first = afresh(threadIdx.x) * Width, point = first & (job.tile_points - 1);
        const uint32_t rows = kBlock * Width >> job.point_bits,
                       end = point < tile.points ? tile.channels : 0;
        T* output = settled(tile.output + point);
#pragma unroll 2
        for (uint32_t channel = first >> job.point_bits; channel < end; channel += rows) {
            const T* row = results + (channel << job.point_bits) + channel / Count * Count;
            write_once(reinterpret_cast<Piece*>(output + uint64_t(channel) * job.channel_step),
                       sampled ? *reinterpret_cast<const Piece*>(row + point) : Piece{});
        }
    }
};

}  // namespace gs5d
