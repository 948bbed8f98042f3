// Sizing and queueing the kernels, for one element type.
#pragma once

#include "choose.cuh"

namespace gs5d {

struct Device {
    int multiprocessors = 0, l2_bytes = 0;
    bool overlaps = false;  // Whether a kernel may start before the last has finished.
};

// `overlaps` depends on what the code was compiled for: PTX for an older GPU has no wait in it.
// Asking takes microseconds, so the answer is kept.
template <class T>
cudaError_t current_device(Device& device) {
    thread_local int known_index = -1;
    thread_local Device known;
    int index = 0, driver = 0;
    if (const cudaError_t error = cudaGetDevice(&index)) return error;
    if (index != known_index) {
        cudaFuncAttributes code{};
        if (const cudaError_t error = cudaFuncGetAttributes(&code, plain<T>)) return error;
        cudaDeviceGetAttribute(&known.multiprocessors, cudaDevAttrMultiProcessorCount, index);
        cudaDeviceGetAttribute(&known.l2_bytes, cudaDevAttrL2CacheSize, index);
        cudaDriverGetVersion(&driver);
        const bool graphs_can_hold_it = std::min(driver, CUDART_VERSION) >= 12030;
        known.overlaps = code.ptxVersion >= 90 && graphs_can_hold_it;
        known_index = index;
    }
    device = known;
    return cudaSuccess;
}

inline cudaError_t queue(void (*kernel)(Job), dim3 blocks, int threads, bool overlap,
                         const Job& job, cudaStream_t stream) {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, dim3(threads), 0, stream, &early, overlap};
    return cudaLaunchKernelEx(&config, kernel, job);
}

// A block's coordinate work is repeated for each share of the channels. So they are shared out
// only as far as it takes to fill the GPU a few times over, and never below four to a block.
// A grid much finer than the volume finds it in the L1 cache, and has no waits to hide.
template <class L>
dim3 size_direct(Job& job, const Device& device) {
    const gs5d_problem& p = job.problem;
    const int64_t blocks =
        divide_up(p.points, kThreads * (L::kChannels == 1 ? kOneChannelPoints : 1));
    const int blocks_per_sm = p.points >= 8 * voxels_of(p) ? 6 : 30;
    const int64_t wanted = divide_up(blocks_per_sm * device.multiprocessors, blocks * p.batch);
    job.block_channels = divide_up(p.channels, std::clamp<int64_t>(p.channels / 4, 1, wanted));
    const bool sweeps_it_all = 2 * p.points >= job.voxels;
    job.prefetched_channels = sweeps_it_all && !fits_in_l2(p, device.l2_bytes) ? job.channels : 0;
    job.voxels_a_point = float(job.voxels) / float(job.points);
    return dim3(blocks, divide_up(p.channels, job.block_channels), p.batch);
}

template <class L>
void size_packed(Job& job, const Packing& packing) {
    // Steps of the golden ratio spread the runs out, and keep them off the volume's faces.
    const int64_t last_run = std::max<int64_t>(job.problem.batch * job.problem.points - 4, 0);
    for (int i = 0; i < 8; ++i) job.runs[i] = std::fmod((i + 1) * 0.618034, 1) * last_run;
    job.records = packing.records;
    job.by_groups = Divisor(packing.groups);
    job.by_bricks[0] = Divisor(packing.bricks[0]);
    job.by_bricks[1] = Divisor(packing.bricks[1]);
    job.by_pack_tiles = Divisor(divide_up(job.records, L::kPackRecords));
    job.by_gather_tiles = Divisor(divide_up(job.points, Gather<L>::kPoints));
    job.pack_tiles = packing.groups * job.by_pack_tiles.value;
    job.gather_tiles = job.problem.batch * packing.groups * job.by_gather_tiles.value;
}

template <class T, int RecordBytes = sizeof(T)>
cudaError_t launch_tuned(Job& job, const Packing& packing, const Device& device,
                         cudaStream_t stream) {
    if constexpr (RecordBytes < kLargestRecord) {
        if (packing.record_bytes > RecordBytes) {
            return launch_tuned<T, 2 * RecordBytes>(job, packing, device, stream);
        }
    }
    using L = Layout<T, RecordBytes>;
    dim3 blocks = size_direct<L>(job, device);
    if (job.route == GS5D_DIRECT) {
        return queue(direct_or_pack<L>, blocks, kThreads, device.overlaps, job, stream);
    }
    size_packed<L>(job, packing);
    auto first = direct_or_pack<L>;
    if (job.route == GS5D_PACKED) {
        first = pack_only<L>;
        blocks = dim3(job.by_pack_tiles.value, packing.groups, blocks.z);
    } else {  // Few points must not leave a large volume to few blocks.
        const int64_t enough = divide_up(8 * device.multiprocessors, blocks.y * blocks.z);
        blocks.x =
            std::max<int64_t>(blocks.x, std::min<int64_t>(enough, job.pack_tiles / blocks.y));
    }
    const cudaError_t error = queue(first, blocks, kThreads, device.overlaps, job, stream);
    if (error) return error;
    // No more blocks than run at once, so that they are soon gone if there is nothing to do.
    const uint32_t resident = Gather<L>::kBlocksPerSm * device.multiprocessors;
    return queue(gather_if_packed<L>, std::min(job.gather_tiles, resident),
                 Gather<L>::kBlockThreads, device.overlaps, job, stream);
}

template <class T>
cudaError_t launch(Job job, const Packing& packing, cudaStream_t stream) {
    const gs5d_problem& p = job.problem;
    if (job.route == GS5D_PLAIN) {
        const int64_t blocks =
            std::min<int64_t>(divide_up(p.batch * p.points, kThreads), INT32_MAX);
        return queue(plain<T>, blocks, kThreads, false, job, stream);
    }
    Device device;
    if (const cudaError_t error = current_device<T>(device)) return error;
    if (job.route == GS5D_AUTO && packing_always_pays(p, packing, device.l2_bytes)) {
        job.route = GS5D_PACKED;
    }
    job.channels = p.channels;
    job.voxels = voxels_of(p);
    job.points = p.points;
    job.row_step = p.height > 1 ? p.width : 0;
    job.plane_step = p.depth > 1 ? p.width * p.height : 0;
    return launch_tuned<T>(job, packing, device, stream);
}

}  // namespace gs5d
