// Picking the kernels for a job and queueing them, for one element type.
#pragma once

#include "choose.cuh"
#include "sizing.cuh"

namespace gs5d {

template <class T>
struct Launch : Sizing<T> {
    using Sizing<T>::job, Sizing<T>::packing, Sizing<T>::device, Sizing<T>::p;

    cudaError_t run() {
        if (job.route == GS5D_AUTO && packing_always_pays(p, packing, device.l2_bytes)) {
            job.route = GS5D_PACKED;
        }
        job.channels = p.channels;
        job.points = p.points;
        job.channel_step = job.layout.channels_last_output ? 1 : p.points;
        job.point_step = job.layout.channels_last_output ? p.channels : 1;
        return run(job.route == GS5D_DIRECT ? this->read_in_place() : packing.record_bytes);
    }

    // Count is the channels in a Vector of these bytes.
    template <int Count = 1>
    cudaError_t run(size_t bytes) {
        if constexpr (Count * sizeof(T) < kVectorBytes) {
            if (bytes > Count * sizeof(T)) return run<2 * Count>(bytes);
        }
        if (job.route != GS5D_DIRECT) {
            if (const cudaError_t error = queue_packing<Count>()) return error;
            this->read_packed();
        }
        return queue_gather<Count>();
    }

    template <int Count>
    cudaError_t queue_gather() {
        const auto by_point = [&](auto kind) {
            return this->template queue_points<decltype(kind)>(Count);
        };
        if (job.source.by_lanes.value > 1) {
            return job.layout.channels_last_output
                       ? queue_teams<RecordGather<T, Count, false>>(Count)
                       : queue_teams<RecordGather<T, Count, true>>(Count);
        }
        if (job.follows_packing && packing.has_bricks)
            return by_point(PointGather<T, Count, kBricks>());
        if (job.source.step[0] != Count) return by_point(PointGather<T, Count, kStrided>());
        if (Count > 1) return by_point(PointGather<T, Count, kAdjacent>());
        return p.channels == 1 ? with_planar<2>(by_point) : with_planar<1>(by_point);
    }

    // Calls `use` with the gather for single values that are adjacent along x.
    template <int Points, class Use>
    cudaError_t with_planar(Use use) {
        if constexpr (sizeof(T) == 2) {
            if (this->has_even_rows()) return use(PointGather<T, 1, kPaired, Points>());
        }
        return use(PointGather<T, 1, kAdjacent, Points>());
    }

    // Blocks that take tiles need be no more than run at once. With nothing to do, they are soon
    // gone.
    template <class Gather>
    uint32_t resident_blocks() const {
        return std::min<uint32_t>(Gather::kBlocksPerSm * device.multiprocessors, job.tiles);
    }

    template <class Gather>
    cudaError_t queue_points(int count) {
        dim3 blocks = this->template size_point_tiles<Gather>(count);
        if (Gather::kNumbered)
            blocks = job.route == GS5D_AUTO ? resident_blocks<Gather>() : job.tiles;
        return device.queue(gather<Gather>, blocks, Gather::kBlock, 0, job);
    }

    template <class Gather>
    cudaError_t queue_teams(int count) {
        this->size_team_tiles(count);
        const size_t shared = Gather::shared_bytes(job.tile_points, job.source.by_lanes.value);
        return device.queue(gather<Gather>, resident_blocks<Gather>(), Gather::kBlock, shared, job);
    }

    template <int Count>
    cudaError_t queue_packing() {
        if (packing.is_table) return queue_pack<Pack<T, Count, 1, false, 1>>();
        if constexpr (Count * sizeof(T) == kVectorBytes) {
            if (packing.record_bytes == 32) return queue_records<Pack<T, Count, 2, false, 2>>();
            if (packing.record_bytes == 64) return queue_records<Pack<T, Count, 4, false, 2>>();
            if (packing.record_bytes == 128) return queue_records<Pack<T, Count, 8, false, 2>>();
        }
        constexpr int kLayers = Count >= 4 ? 2 : 8 / Count;
        if (job.route == GS5D_PACKED) return queue_pack<Pack<T, Count, 1, true, kLayers>>();
        // Here the blocks are the direct route's, so a tile of packing is kept as small as its
        // tiles.
        return queue_choice<Pack<T, Count, 1, true, Count == 1 ? kLayers : 1>,
                            Count == 1 ? 2 : 1>();
    }

    template <class Pack>
    cudaError_t queue_records() {
        return job.route == GS5D_PACKED ? queue_pack<Pack>() : queue_choice<Pack, 1>();
    }

    template <class Pack>
    cudaError_t queue_pack() {
        this->template size_pack_tiles<Pack>();
        return device.queue(pack_only<Pack>, job.pack_tiles, kThreads, 0, job);
    }

    template <class Pack, int Points>
    cudaError_t queue_choice() {
        this->template size_pack_tiles<Pack>();
        this->prepare_choice();
        this->read_in_place();
        return with_planar<Points>([&](auto kind) {
            using Direct = decltype(kind);
            dim3 blocks = this->template size_point_tiles<Direct>(1);
            // Few points must not leave a large volume to few blocks.
            const uint32_t enough =
                std::min<uint32_t>(Direct::kBlocksPerSm * device.multiprocessors, job.pack_tiles);
            blocks.x = std::max(blocks.x, enough / (blocks.y * blocks.z));
            return device.queue(direct_or_pack<Pack, Direct>, blocks, kThreads, 0, job);
        });
    }
};

template <class T>
cudaError_t launch(const Job& job, const Packing& packing, cudaStream_t stream) {
    Device device{stream};
    if (job.route == GS5D_PLAIN) {
        const int64_t blocks = divide_up(job.problem.batch * job.problem.points, kThreads);
        return device.queue(plain<T>, std::min<int64_t>(blocks, INT32_MAX), kThreads, 0, job);
    }
    if (const cudaError_t error = device.describe<T>()) return error;
    return Launch<T>{{job, packing, device}}.run();
}

}  // namespace gs5d
