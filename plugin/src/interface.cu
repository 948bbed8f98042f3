// The C interface: check a problem, plan it, and hand it to the kernels of its type.
#include "job.cuh"

namespace gs5d {

template <class T>
cudaError_t launch(Job job, const Packing& packing, cudaStream_t stream);

namespace {

// Far more than any GPU holds, and small enough that no count of bytes overflows.
constexpr double kMostElements = 0x1p50;

bool within(int32_t setting, int32_t last) { return setting >= 0 && setting <= last; }
bool is_empty(const gs5d_problem& p) { return !p.batch || !p.channels || !p.points; }

bool is_aligned(const void* address, size_t bytes) {
    return address && reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace
}  // namespace gs5d

using namespace gs5d;

int gs5d_check(const gs5d_problem* problem) {
    if (!problem) return GS5D_BAD_POINTER;
    const gs5d_problem& p = *problem;
    if (!within(p.volume_type, GS5D_BF16) || !within(p.grid_type, GS5D_BF16) ||
        !within(p.mode, GS5D_NEAREST) || !within(p.padding, GS5D_REFLECTION) ||
        !within(p.align_corners, 1) || !within(p.route, GS5D_PACKED)) {
        return GS5D_BAD_SETTING;
    }
    if (std::min({p.batch, p.channels, p.depth, p.height, p.width, p.points}) < 0) {
        return GS5D_BAD_SIZE;
    }
    if (is_empty(p)) return GS5D_OK;
    const double voxels = double(p.depth) * p.height * p.width;
    if (double(p.batch) * p.channels * std::max<double>(voxels, p.points) > kMostElements) {
        return GS5D_BAD_SIZE;
    }
    if (voxels == 0) return GS5D_EMPTY_VOLUME;
    const bool denied = p.route == GS5D_PACKED && plan_for(p, SIZE_MAX).route != GS5D_PACKED;
    return denied ? GS5D_CANNOT_PACK : GS5D_OK;
}

size_t gs5d_workspace_bytes(const gs5d_problem* problem) {
    if (gs5d_check(problem) || is_empty(*problem)) return 0;
    return plan_for(*problem, SIZE_MAX).packing.bytes;
}

size_t gs5d_workspace_bound(const gs5d_problem* largest) {
    if (gs5d_check(largest) || is_empty(*largest)) return 0;
    // A smaller problem may be packed where this one is not, and with fewer channels it has other
    // bricks. Those never take more than this one's would, were it padded to the widest bricks.
    gs5d_problem padded = *largest;
    padded.width = divide_up(padded.width, 4) * 4;
    padded.height = divide_up(padded.height, 4) * 4;
    padded.depth = divide_up(padded.depth, 4) * 4;
    return std::min(packing_of(padded).bytes, 2 * volume_bytes(*largest));
}

int gs5d_launch(const gs5d_problem* problem, const void* volume, const void* grid, void* output,
                void* workspace, size_t workspace_bytes, void* stream) {
    if (const int status = gs5d_check(problem)) return status;
    const gs5d_problem& p = *problem;
    if (is_empty(p)) return GS5D_OK;
    const Plan plan = plan_for(p, workspace ? workspace_bytes : 0);
    if (p.route == GS5D_PACKED && plan.route != GS5D_PACKED) return GS5D_CANNOT_PACK;
    const size_t element = element_bytes(p.volume_type);
    if (!is_aligned(volume, element) || !is_aligned(output, element) ||
        !is_aligned(grid, element_bytes(p.grid_type)) ||
        (plan.packing.bytes && !is_aligned(workspace, 16))) {
        return GS5D_BAD_POINTER;
    }

    Job job{volume, grid, output, workspace, p.grid_type, plan.route, p.mode == GS5D_NEAREST};
    job.space = space_of(p);
    job.problem = p;
    const auto run = p.volume_type == GS5D_FP32   ? launch<float>
                     : p.volume_type == GS5D_FP16 ? launch<__half>
                                                  : launch<__nv_bfloat16>;
    return run(job, plan.packing, static_cast<cudaStream_t>(stream));
}

const char* gs5d_status_text(int status) {
    switch (status) {
        case GS5D_BAD_SETTING:
            return "a type, the mode, the padding, align_corners or the route is out of range";
        case GS5D_BAD_SIZE:
            return "a size is negative, or a tensor has more than 2^50 elements";
        case GS5D_EMPTY_VOLUME:
            return "the grid has points, but the volume has no voxels to sample";
        case GS5D_BAD_POINTER:
            return "a pointer is null or misaligned";
        case GS5D_CANNOT_PACK:
            return "the packed route does not suit this shape, or its workspace is too small";
        default:
            return status < 0 ? "unknown status" : cudaGetErrorString(cudaError_t(status));
    }
}
