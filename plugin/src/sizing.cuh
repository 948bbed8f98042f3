// Filling in a Job: where its kernels read, and how the work is cut into tiles. Host code.
#pragma once

#include "device.cuh"

namespace gs5d {

template <class T>
struct Sizing {
    Job job;
    const Packing& packing;
    const Device& device;
    const gs5d_problem& p = job.problem;
    const int64_t* strides = job.layout.volume_strides;

    void set_steps(const int64_t (&steps)[3]) {
        Source& source = job.source;
        for (int axis = 0; axis < 3; ++axis) {
            // A window's second voxel, on an axis that has none, is its first again.
            source.step[axis] = job.space.size[axis] > 1 ? steps[axis] : 0;
            for (int i = 0; i < 8; ++i)
                source.corner_step[i] += (i >> axis & 1) * source.step[axis];
        }
    }

    // The bits that the start of any row may have set, in elements. An axis of size 1 adds none.
    int64_t row_starts(bool of_each_channel) const {
        const int64_t sizes[] = {p.batch, of_each_channel ? p.channels : 1, p.depth, p.height};
        int64_t bits = uintptr_t(job.volume) / sizeof(T);
        for (int axis = 0; axis < 4; ++axis) bits |= sizes[axis] > 1 ? strides[axis] : 0;
        return bits;
    }

    // Points the job at the volume itself. It returns the bytes of the widest Vector that suits it.
    int read_in_place() {
        int64_t count = 1, lanes = 1;
        if (is_channels_last(p, job.layout)) {
            const int64_t bits = row_starts(false) | (p.width > 1 ? strides[4] : 0) | p.channels |
                                 kVectorBytes / sizeof(T);
            count = bits & -bits;
            if (voxel_bytes(p) > kVectorBytes && !is_table(p)) {  // A team for each line's worth.
                const int64_t most = std::min<int64_t>(kLineBytes / (count * sizeof(T)), 32);
                lanes = divide_up(p.channels / count, divide_up(p.channels / count, most));
            }
        }
        const uint32_t width = lanes * count, groups = divide_up(p.channels, width);
        job.source = {job.volume, strides[0], uint32_t(width * strides[1]), groups, Divisor(lanes)};
        set_steps({strides[4], strides[3], strides[2]});
        return count * sizeof(T);
    }

    void read_packed() {
        const int64_t record = packing.record_bytes / sizeof(T), slab = packing.records * record;
        const int64_t filled = std::min<int64_t>(packing.record_bytes, voxel_bytes(p));
        const int64_t brick = packing.has_bricks ? kLineBytes / sizeof(T) : record;
        job.source = {job.workspace, packing.groups * slab, uint32_t(slab),
                      uint32_t(packing.groups), Divisor(divide_up(filled, kVectorBytes))};
        set_steps({brick, brick * packing.bricks[0], record * packing.layer_records});
        job.follows_packing = true;
    }

    // Whether every row of the volume starts and ends on a pair of elements.
    bool has_even_rows() const { return (row_starts(true) | p.width) % 2 == 0; }

    // Whether the output can be written `count` elements at a time, along an axis of this size.
    bool takes_vectors(int count, int64_t size) const {
        return size % count == 0 && uintptr_t(job.output) % (count * sizeof(T)) == 0;
    }

    // Returns the tiles along each of their axes.
    dim3 size_tiles(int tile_points, int64_t share_groups) {
        job.tile_points = tile_points;
        job.share_groups = share_groups;
        job.by_runs = Divisor(divide_up(p.points, tile_points));
        job.by_shares = Divisor(divide_up(job.source.groups, share_groups));
        job.tiles = p.batch * job.by_shares.value * job.by_runs.value;
        return dim3(job.by_runs.value, job.by_shares.value, p.batch);
    }

    template <class Gather>
    dim3 size_point_tiles(int count) {
        const int64_t runs = divide_up(p.points, Gather::kTurn), turns = p.batch * runs;
        const int64_t resident = Gather::kBlocksPerSm * device.multiprocessors;
        job.grid_hop = Gather::kBlock * job.grid_steps[1];
        job.writes_vectors = job.layout.channels_last_output && takes_vectors(count, p.channels);

        // A tile's work on coordinates is repeated for each share of the channels. So they are
        // shared out only as far as it takes to fill the GPU a few times, never below four each.
        const int64_t wanted = (Gather::kLean && p.points < 8 * voxels_of(p) ? 3 : 1) * resident;
        const int64_t shares = std::clamp<int64_t>(p.channels / 4, 1, divide_up(wanted, turns));
        int64_t share = divide_up(job.source.groups, shares);
        if constexpr (Gather::kLean) {
            if (2 * p.points < voxels_of(p)) {  // Its channels take turns in the L2 cache.
                const int64_t fit = device.l2_bytes / 2 / (voxels_of(p) * sizeof(T));
                if (turns > resident) share = std::min(share, std::max<int64_t>(fit, 2));
            } else if (strides[2] == p.height * p.width && strides[3] == p.width &&
                       !fits_in_l2(p, device.l2_bytes)) {
                job.sweep_step = float(voxels_of(p)) / p.points;
                job.sweep_end = voxels_of(p) - 1;
            }
        }

        // Blocks that take tiles need a few each. Other tiles should fill the GPU exactly, n times.
        const int64_t most = Gather::kLean ? 1 : Gather::kPlanar ? 8 : 4;
        const int64_t filling = divide_up(turns, most * resident) * resident;
        const int64_t each = Gather::kNumbered
                                 ? turns / (3 * resident)
                                 : divide_up(runs, std::max<int64_t>(filling / p.batch, 1));
        return size_tiles(Gather::kTurn * std::clamp<int64_t>(each, 1, most),
                          std::max(share, divide_up(job.source.groups, kMostBlocks)));
    }

    // Long tiles spread their fixed cost, but a small problem needs enough of them to fill the GPU.
    void size_team_tiles(int count) {
        const int64_t points = p.batch * job.source.groups * p.points;
        uint32_t& bits = job.point_bits;
        bits = job.source.by_lanes.value <= 4 ? 7 : p.points >= 4 * voxels_of(p) ? 6 : 5;
        while (bits > 5 && points >> bits < 7 * device.multiprocessors) --bits;
        job.writes_vectors =
            takes_vectors(count, job.layout.channels_last_output ? p.channels : p.points);
        size_tiles(1 << bits, 1);
    }

    template <class Pack>
    void size_pack_tiles() {
        job.records = packing.records;
        job.layer_records = packing.layer_records;
        job.by_bricks = Divisor(packing.bricks[0]);
        job.by_pieces = Divisor(divide_up(packing.layer_records, Pack::kRecords));
        job.by_stacks = Divisor(divide_up(packing.bricks[2], Pack::kLayers));
        job.by_groups = Divisor(packing.groups);
        job.pack_tiles = p.batch * packing.groups * job.by_stacks.value * job.by_pieces.value;
    }

    // Steps of the golden ratio spread the probes out, and keep them off the volume's faces.
    void prepare_choice() {
        for (int i = 0; i < 8; ++i) {
            const double turns = (i + 1) * 0.618034, place = (turns - int(turns)) * p.batch;
            const int64_t item = place, point = (place - item) * (p.points - 4);
            job.probes[i] = item * job.grid_steps[0] + point * job.grid_steps[1];
        }
        job.scattered_rows = scattered_rows(p);
        char* end = static_cast<char*>(job.workspace) + packing.bytes;
        if (packing.has_counter) job.tiles_taken = reinterpret_cast<uint32_t*>(end - kCounterBytes);
    }
};

}  // namespace gs5d
