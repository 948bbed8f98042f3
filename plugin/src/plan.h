// Which kernels a problem gets, and how the volume is packed for them. Plain host code.
//
// On a scattered grid the time goes on requests to the L2 cache, each of which serves one line of
// 128 bytes. Packing fills a line with values that are wanted together: the channels of one voxel,
// which we call a record, and then the records of a brick of voxels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "coordinates.h"

namespace gs5d {

// The most that one instruction reads, and that one request to the cache serves.
constexpr int kVectorBytes = 16, kLineBytes = 128;
// On the second and third axes of a launch.
constexpr int64_t kMostBlocks = 65535;
// Where there is room, bricks are followed by a count of the tiles that blocks have taken.
constexpr int kCounterBytes = 4;
// fp32 holds every voxel's position on an axis up to this size.
constexpr int64_t kAxisLimit = 1 << 24;

// A brick fills one cache line. Within it, the bits of a record's number are those of x, y and z
// in turn (Morton's order), so that each half and quarter of the line is a compact box too.
GS5D_SHARED constexpr int brick_bits(int record_bytes) {
    return record_bytes > 8 ? 3 : record_bytes > 4 ? 4 : record_bytes > 2 ? 5 : 6;
}
GS5D_SHARED constexpr int brick_bits(int record_bytes, int axis) {
    return (brick_bits(record_bytes) + 2 - axis) / 3;
}

GS5D_SHARED constexpr uint32_t spread_bits(uint32_t x) { return (x & 1) | (x & 2) << 2; }

// The workspace is [batch][groups][layers][bricks of a layer][voxels of a brick][channels of a
// group]. Long records, and those of a table, are each a brick of their own.
struct Packing {
    int record_bytes = 0;
    bool is_table = false, has_bricks = false, has_counter = false;
    int64_t groups = 0;
    int64_t bricks[3] = {};
    int64_t layer_records = 0, records = 0;  // In one group of one volume, padding included.
    size_t bytes = 0;
};

struct Plan {
    int32_t route;  // GS5D_AUTO leaves the choice between direct and packed to the GPU.
    Packing packing;
};

inline int element_bytes(int32_t type) { return type == GS5D_FP32 ? 4 : 2; }
inline int64_t voxels_of(const gs5d_problem& p) { return p.depth * p.height * p.width; }
inline int64_t voxel_bytes(const gs5d_problem& p) {
    return p.channels * element_bytes(p.volume_type);
}
inline size_t volume_bytes(const gs5d_problem& p) {
    return p.batch * voxels_of(p) * voxel_bytes(p);
}
inline int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

inline bool is_channels_last(const gs5d_problem& p, const gs5d_layout& layout) {
    return p.channels > 1 && layout.volume_strides[1] == 1;
}

// The volume, its packed copy and the output, with room to spare.
inline bool fits_in_l2(const gs5d_problem& p, size_t l2_bytes) {
    return 5 * volume_bytes(p) <= l2_bytes;
}

// Many points look up each voxel of a small volume, such as a colour table or a bilateral grid.
// The L1 cache then holds what they want, and what is left to save is instructions.
inline bool is_table(const gs5d_problem& p) {
    return p.mode == GS5D_LINEAR && p.channels > 1 && p.channels <= 16 &&
           p.points >= 4 * voxels_of(p) && voxels_of(p) * voxel_bytes(p) <= 4 << 20;
}

inline Packing packing_of(const gs5d_problem& p, bool table) {
    const int64_t sizes[3] = {p.width, p.height, p.depth};
    Packing packing{2, table, !table && voxel_bytes(p) <= kVectorBytes};
    const int longest = table ? kVectorBytes : kLineBytes;
    int& record_bytes = packing.record_bytes;
    while (record_bytes < std::min<int64_t>(voxel_bytes(p), longest)) record_bytes *= 2;
    // Records of half the length serve as well, and may leave less of the last one empty.
    if (record_bytes == longest && divide_up(voxel_bytes(p), longest / 2) % 2) record_bytes /= 2;
    packing.groups = divide_up(voxel_bytes(p), record_bytes);
    for (int axis = 0; axis < 3; ++axis) {
        const int bits = packing.has_bricks ? brick_bits(record_bytes, axis) : 0;
        packing.bricks[axis] = divide_up(sizes[axis], 1 << bits);
    }
    packing.layer_records = packing.bricks[0] * packing.bricks[1];
    if (packing.has_bricks) packing.layer_records <<= brick_bits(record_bytes);
    // With an odd pitch, voxels that differ only in depth lie in different banks of the cache.
    if (table) packing.layer_records += 1 - packing.layer_records % 2;
    packing.records = packing.layer_records * packing.bricks[2];
    packing.bytes = size_t(packing.groups * p.batch * packing.records) * record_bytes;
    packing.has_counter =
        packing.has_bricks && packing.bytes + kCounterBytes <= 2 * volume_bytes(p);
    packing.bytes += packing.has_counter * kCounterBytes;
    return packing;
}

// The tuned kernels count in 32 bits: the voxels of a channel, the points of an item, the tiles.
inline bool suits_tuned_kernels(const gs5d_problem& p, const gs5d_layout& layout) {
    const int64_t* strides = layout.volume_strides;
    const double span = double(p.depth - 1) * strides[2] + double(p.height - 1) * strides[3] +
                        double(p.width - 1) * strides[4];
    const double tiles = double(p.batch) * divide_up(p.points, 32) * p.channels;
    return std::max({p.width, p.height, p.depth}) <= kAxisLimit && span <= INT32_MAX &&
           tiles <= INT32_MAX && p.points <= 1 << 30 && p.batch <= kMostBlocks &&
           p.channels <= 1 << 24 && strides[1] <= INT32_MAX && layout.grid_strides[1] < 1 << 30;
}

inline bool can_pack(const gs5d_problem& p, const Packing& packing) {
    const int64_t slab = packing.records * packing.record_bytes / element_bytes(p.volume_type);
    const int64_t pieces = packing.bricks[2] * divide_up(packing.layer_records, 32);
    return slab <= 1 << 30 && p.batch * packing.groups * pieces <= 1 << 30 &&
           packing.bytes <= 2 * volume_bytes(p);
}

// Packing costs a launch and a pass over the whole volume, and pays back on each scattered point.
inline bool packing_can_pay(const gs5d_problem& p, const gs5d_layout& layout,
                            const Packing& packing) {
    const bool linear = p.mode == GS5D_LINEAR;
    const int64_t requests = p.batch * p.points * p.channels * (linear ? 4 : 1);
    if (requests < 1 << 19 || p.points < 32 || packing.layer_records < 32) return false;
    if (packing.is_table) return requests >= 1 << 21;
    if (is_channels_last(p, layout) || layout.volume_strides[4] != 1 || p.width == 1) return false;
    const bool stays_in_l1 = voxels_of(p) * voxel_bytes(p) <= 128 << 10;
    if (stays_in_l1 && !(linear && packing.record_bytes >= 32)) return false;
    const int64_t voxels_a_point = linear ? (p.channels > 1 ? 8 : 4) : (p.channels > 2 ? 2 : 0);
    return p.points * voxels_a_point >= voxels_of(p);
}

// On a smooth grid packing then loses no more than looking at the grid would cost: the volume is
// small beside the grid; or its values are halves, which the direct route reads no faster than
// floats; or it has many channels and stays in the L2 cache.
inline bool packing_always_pays(const gs5d_problem& p, const Packing& packing, size_t l2_bytes) {
    if (p.mode != GS5D_LINEAR || p.channels == 1) return false;
    if (packing.is_table || (packing.has_bricks && p.points >= 4 * voxels_of(p))) return true;
    if (p.points < voxels_of(p)) return false;
    const bool halves = p.volume_type != GS5D_FP32;
    if (fits_in_l2(p, l2_bytes)) return halves || packing.record_bytes >= 64;
    return halves && p.points < 4 * voxels_of(p);
}

// Otherwise it pays once neighbouring points are this many rows of the volume apart. That is
// later where the copy is dearer for each point, and where few channels share each read of it.
inline float scattered_rows(const gs5d_problem& p) {
    const float copied = float(voxels_of(p)) / p.points;
    if (p.channels == 1) return (p.volume_type == GS5D_FP32 ? 0.2f : 0.6f) + 0.4f * copied;
    return (0.3f + 0.045f * element_bytes(p.volume_type) * copied) *
           std::max(4.f / p.channels, 1.f);
}

// For a problem that is not empty. If it asks for a route that it cannot have, it gets a plainer.
inline Plan plan_for(const gs5d_problem& p, const gs5d_layout& layout, size_t workspace_bytes) {
    if (p.route == GS5D_PLAIN || !suits_tuned_kernels(p, layout)) return {GS5D_PLAIN, {}};
    Packing packing = packing_of(p, is_table(p));
    if (!can_pack(p, packing)) packing = packing_of(p, false);
    const bool wanted =
        p.route == GS5D_PACKED || (p.route == GS5D_AUTO && packing_can_pay(p, layout, packing));
    if (wanted && can_pack(p, packing) && packing.bytes <= workspace_bytes) {
        return {p.route, packing};
    }
    return {GS5D_DIRECT, {}};
}

}  // namespace gs5d
