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

constexpr int kLargestRecord = 128;
// The packed kernels mark a missing neighbour with this much below 0, and add three offsets.
constexpr int32_t kRecordLimit = 1 << 29;
// fp32 holds every voxel's position on an axis up to this size.
constexpr int64_t kAxisLimit = 1 << 24;

// A brick fills one cache line. Within it, the bits of a record's number are those of x, y and z
// in turn (Morton's order), so that each half and quarter of the line is a compact box too.
// Records of 32 bytes or more stay in the volume's order.
GS5D_SHARED constexpr int brick_bits(int record_bytes) {
    return record_bytes > 16  ? 0
           : record_bytes > 8 ? 3
           : record_bytes > 4 ? 4
           : record_bytes > 2 ? 5
                              : 6;
}
GS5D_SHARED constexpr int brick_bits(int record_bytes, int axis) {
    return (brick_bits(record_bytes) + 2 - axis) / 3;
}

// The workspace is [batch][groups][bricks][voxels of a brick][channels of a group].
struct Packing {
    int record_bytes = 0;
    int64_t groups = 0;
    int64_t bricks[3] = {};
    int64_t records = 0;  // In one group of one volume, the bricks' overhang included.
    size_t bytes = 0;
};

struct Plan {
    int32_t route;  // GS5D_AUTO leaves the choice between direct and packed to the GPU.
    Packing packing;
};

inline int element_bytes(int32_t type) { return type == GS5D_FP32 ? 4 : 2; }
inline int64_t voxels_of(const gs5d_problem& p) { return p.depth * p.height * p.width; }
inline int64_t divide_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

inline size_t volume_bytes(const gs5d_problem& p) {
    return size_t(p.batch * p.channels * voxels_of(p)) * element_bytes(p.volume_type);
}

// The volume, its packed copy and the output, with room to spare.
inline bool fits_in_l2(const gs5d_problem& p, size_t l2_bytes) {
    return 5 * volume_bytes(p) <= l2_bytes;
}

inline Packing packing_of(const gs5d_problem& p) {
    const int64_t voxel_bytes = p.channels * element_bytes(p.volume_type);
    const int64_t sizes[3] = {p.width, p.height, p.depth};
    Packing packing;
    packing.record_bytes = 2;
    while (packing.record_bytes < std::min<int64_t>(voxel_bytes, kLargestRecord)) {
        packing.record_bytes *= 2;
    }
    // Half-size records are as good a fit for a request, and may leave less of it empty.
    if (packing.record_bytes == kLargestRecord && divide_up(voxel_bytes, 64) % 2) {
        packing.record_bytes = 64;
    }
    packing.groups = divide_up(voxel_bytes, packing.record_bytes);
    packing.records = 1;
    for (int axis = 0; axis < 3; ++axis) {
        const int side = 1 << brick_bits(packing.record_bytes, axis);
        packing.bricks[axis] = divide_up(sizes[axis], side);
        packing.records *= packing.bricks[axis] * side;
    }
    packing.bytes = size_t(packing.groups * p.batch * packing.records) * packing.record_bytes;
    return packing;
}

// The tuned kernels count in 32 bits, give each item of the batch a layer of their blocks, and
// read x and x + 1 together.
inline bool suits_tuned_kernels(const gs5d_problem& p) {
    return p.width > 1 && std::max({p.width, p.height, p.depth}) <= kAxisLimit &&
           std::max({voxels_of(p), p.points, p.channels}) <= INT32_MAX && p.batch <= 65535;
}

inline bool can_pack(const gs5d_problem& p, const Packing& packing) {
    const int64_t tiles = p.batch * packing.groups * divide_up(p.points, 32);
    const int64_t pieces = packing.groups * divide_up(packing.records, 32);
    return packing.records < kRecordLimit && std::max(tiles, pieces) <= INT32_MAX &&
           packing.groups <= 65535 && packing.bytes <= 2 * volume_bytes(p);
}

// Packing costs a launch and a pass over the whole volume, and pays back on each scattered point.
inline bool packing_can_pay(const gs5d_problem& p, const Packing& packing) {
    const bool linear = p.mode == GS5D_LINEAR;
    const int64_t requests = p.batch * p.points * p.channels * (linear ? 4 : 1);
    const int64_t voxels_a_point = linear ? (p.channels > 1 ? 8 : 4) : (p.channels > 2 ? 2 : 0);
    const bool stays_in_l1 = volume_bytes(p) / p.batch <= 128 << 10;
    if (stays_in_l1 && !(linear && packing.record_bytes >= 32)) return false;
    return requests >= 1 << 19 && p.points >= 32 && p.points * voxels_a_point >= voxels_of(p);
}

// With many channels and a volume that stays in the L2 cache, packing is so cheap that on a smooth
// grid it loses no more than looking at the grid would cost.
inline bool packing_always_pays(const gs5d_problem& p, const Packing& packing, size_t l2_bytes) {
    return p.mode == GS5D_LINEAR && packing.record_bytes >= 64 && p.points >= voxels_of(p) &&
           fits_in_l2(p, l2_bytes);
}

// For a problem that is not empty. If it asks for a route that it cannot have, it gets a plainer.
inline Plan plan_for(const gs5d_problem& p, size_t workspace_bytes) {
    if (p.route == GS5D_PLAIN || !suits_tuned_kernels(p)) return {GS5D_PLAIN, {}};
    Packing packing = packing_of(p);
    const bool wanted =
        p.route == GS5D_PACKED || (p.route == GS5D_AUTO && packing_can_pay(p, packing));
    if (wanted && can_pack(p, packing) && packing.bytes <= workspace_bytes) {
        return {p.route, packing};
    }
    packing.bytes = 0;
    return {GS5D_DIRECT, packing};
}

}  // namespace gs5d
