// The C interface: check a problem, plan it, and hand it to the kernels of its type.
#include "job.cuh"

namespace gs5d {

template <class T>
cudaError_t launch(const Job& job, const Packing& packing, cudaStream_t stream);

namespace {

// Far more than any GPU holds, and small enough that no count of bytes overflows.
constexpr double kMostElements = 0x1p50;

bool within(int32_t setting, int32_t last) { return setting >= 0 && setting <= last; }
bool is_empty(const gs5d_problem& p) { return !p.batch || !p.channels || !p.points; }

gs5d_layout dense_layout(const gs5d_problem& p) {
    return {{p.channels * voxels_of(p), voxels_of(p), p.height * p.width, p.width, 1},
            {3 * p.points, 3, 1}};
}

int check_sizes(const gs5d_problem* problem) {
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
    return voxels == 0 ? GS5D_EMPTY_VOLUME : GS5D_OK;
}

bool is_valid(const gs5d_layout& layout) {
    const auto is_stride = [](int64_t stride) { return stride >= 0 && stride <= kMostElements; };
    return within(layout.channels_last_output, 1) &&
           std::all_of(layout.volume_strides, layout.volume_strides + 5, is_stride) &&
           std::all_of(layout.grid_strides, layout.grid_strides + 3, is_stride);
}

// A problem with its layout, which is the dense one if none is given, and its plan.
struct Planned {
    int status;
    gs5d_layout layout{};
    Plan plan{};

    Planned(const gs5d_problem* p, const gs5d_layout* given, size_t workspace_bytes = SIZE_MAX)
        : status(check_sizes(p)) {
        if (status || is_empty(*p)) return;
        layout = given ? *given : dense_layout(*p);
        if (given && !is_valid(layout)) {
            status = GS5D_BAD_LAYOUT;
            return;
        }
        plan = plan_for(*p, layout, workspace_bytes);
        if (p->route == GS5D_PACKED && plan.route != GS5D_PACKED) status = GS5D_CANNOT_PACK;
    }
};

bool is_aligned(const void* address, size_t bytes) {
    return address && reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

}  // namespace
}  // namespace gs5d

using namespace gs5d;

int gs5d_check(const gs5d_problem* problem) { return Planned(problem, nullptr).status; }

size_t gs5d_workspace_bytes(const gs5d_problem* problem) {
    return gs5d_workspace_bytes_strided(problem, nullptr);
}

size_t gs5d_workspace_bytes_strided(const gs5d_problem* problem, const gs5d_layout* layout) {
    return Planned(problem, layout).plan.packing.bytes;
}

size_t gs5d_workspace_bound(const gs5d_problem* largest) {
    if (gs5d_check(largest) || is_empty(*largest)) return 0;
    // A smaller problem may be packed where this one is not, and with fewer channels it has other
    // bricks. Those never take more than this one's would, were it padded to the widest bricks.
    gs5d_problem padded = *largest;
    padded.width = divide_up(padded.width, 4) * 4;
    padded.height = divide_up(padded.height + 2, 4) * 4;  // Two rows hold a table's padding.
    padded.depth = divide_up(padded.depth, 4) * 4;
    return std::min(packing_of(padded, false).bytes + kCounterBytes, 2 * volume_bytes(*largest));
}

int gs5d_launch(const gs5d_problem* problem, const void* volume, const void* grid, void* output,
                void* workspace, size_t workspace_bytes, void* stream) {
    return gs5d_launch_strided(problem, nullptr, volume, grid, output, workspace, workspace_bytes,
                               stream);
}

int gs5d_launch_strided(const gs5d_problem* problem, const gs5d_layout* given, const void* volume,
                        const void* grid, void* output, void* workspace, size_t workspace_bytes,
                        void* stream) {
    const auto [status, layout, plan] = Planned(problem, given, workspace ? workspace_bytes : 0);
    if (status || is_empty(*problem)) return status;
    const gs5d_problem& p = *problem;
    const size_t element = element_bytes(p.volume_type);
    if (!is_aligned(volume, element) || !is_aligned(output, element) ||
        !is_aligned(grid, element_bytes(p.grid_type)) ||
        (plan.packing.bytes && !is_aligned(workspace, 16))) {
        return GS5D_BAD_POINTER;
    }

    Job job{volume, grid, output, workspace, plan.route, p.mode == GS5D_NEAREST};
    job.space = space_of(p);
    job.problem = p;
    job.layout = layout;
    job.dense_fp32_grid = p.grid_type == GS5D_FP32 && layout.grid_strides[2] == 1;
    job.output_item_step = p.channels * p.points;
    for (int i = 0; i < 3; ++i) {
        job.grid_steps[i] = layout.grid_strides[i] * element_bytes(p.grid_type);
    }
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
        case GS5D_BAD_LAYOUT:
            return "a stride is negative or over 2^50, or channels_last_output is neither 0 nor 1";
        default:
            return status < 0 ? "unknown status" : cudaGetErrorString(cudaError_t(status));
    }
}
