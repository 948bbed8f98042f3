/* 5D grid_sample on CUDA, with torch's meaning. It needs neither torch nor TensorRT.
 *
 * Tensors are on the current device, aligned to their element, and dense unless a gs5d_layout
 * says otherwise:
 *   volume [batch, channels, depth, height, width]
 *   grid   [batch, points, 3], each point as (x, y, z) in [-1, 1]
 *   output [batch, channels, points], in the volume's type
 */
#ifndef GRID_SAMPLE_5D_H
#define GRID_SAMPLE_5D_H

#include <stddef.h>
#include <stdint.h>

#define GS5D_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { GS5D_FP32, GS5D_FP16, GS5D_BF16 };
enum { GS5D_LINEAR, GS5D_NEAREST };
enum { GS5D_ZEROS, GS5D_BORDER, GS5D_REFLECTION };

/* GS5D_AUTO is the one to use. The others are its parts, for tests and for comparison. */
enum {
    GS5D_AUTO,   /* Looks at the grid on the GPU, and takes the direct or the packed route. */
    GS5D_PLAIN,  /* One thread a point, with 64-bit indices: the reference. */
    GS5D_DIRECT, /* Reads the volume where it lies. Best for a smooth grid. */
    GS5D_PACKED  /* Repacks the volume in the workspace first. Best for a scattered grid. */
};

/* A positive status is a cudaError_t. */
enum {
    GS5D_OK = 0,
    GS5D_BAD_SETTING = -1,
    GS5D_BAD_SIZE = -2,
    GS5D_EMPTY_VOLUME = -3,
    GS5D_BAD_POINTER = -4,
    GS5D_CANNOT_PACK = -5,
    GS5D_BAD_LAYOUT = -6
};

typedef struct {
    int64_t batch, channels, depth, height, width;
    int64_t points; /* The product of the grid's three spatial sizes. */
    int32_t volume_type, grid_type;
    int32_t mode, padding, align_corners;
    int32_t route;
} gs5d_problem;

/* Where the elements lie. Strides are in elements, from 0 up, and in the order of the axes above.
 */
typedef struct {
    int64_t volume_strides[5], grid_strides[3];
    int32_t channels_last_output; /* If 1, the output is [batch, points, channels]. */
} gs5d_layout;

/* GS5D_OK, or why the problem cannot be run. */
GS5D_API int gs5d_check(const gs5d_problem* problem);

/* The workspace that this problem can use: at most twice the volume's bytes, and often 0. */
GS5D_API size_t gs5d_workspace_bytes(const gs5d_problem* problem);

/* A workspace that serves this problem and every one that is no larger on any axis. */
GS5D_API size_t gs5d_workspace_bound(const gs5d_problem* largest);

/* Queue the work on `stream`, a cudaStream_t. It neither allocates nor waits, so it can be
 * captured. The workspace is aligned to 16 bytes, at best to 256, and need not be cleared. With
 * too small a one, GS5D_AUTO is still right, but slower on a scattered grid. */
GS5D_API int gs5d_launch(const gs5d_problem* problem, const void* volume, const void* grid,
                         void* output, void* workspace, size_t workspace_bytes, void* stream);

/* The same two for tensors in any layout. The bound above holds for every layout. */
GS5D_API size_t gs5d_workspace_bytes_strided(const gs5d_problem* problem,
                                             const gs5d_layout* layout);
GS5D_API int gs5d_launch_strided(const gs5d_problem* problem, const gs5d_layout* layout,
                                 const void* volume, const void* grid, void* output,
                                 void* workspace, size_t workspace_bytes, void* stream);

GS5D_API const char* gs5d_status_text(int status);

#ifdef __cplusplus
}
#endif
#endif
