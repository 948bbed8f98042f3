// Every kernel against the host's arithmetic, on awkward sizes and wild coordinates. It is small
// enough to run under compute-sanitizer.
#include "support.h"

namespace {

int launches = 0;

// Bit 0 of `last` makes the volume channels-last, and bit 1 the output.
void try_routes(gs5d_problem p, bool smooth = false, int last = 0) {
    Trial trial(p, smooth, last & 1, last & 2);
    for (p.route = GS5D_AUTO; p.route <= GS5D_PACKED; ++p.route) {
        if (gs5d_check(&p) == GS5D_CANNOT_PACK) continue;
        Memory workspace(gs5d_workspace_bytes_strided(&p, &trial.layout));
        void *volume = trial.volume.address, *grid = trial.grid.address,
             *output = trial.output.address;
        const int status = last ? gs5d_launch_strided(&p, &trial.layout, volume, grid, output,
                                                      workspace.address, workspace.bytes, nullptr)
                                : gs5d_launch(&p, volume, grid, output, workspace.address,
                                              workspace.bytes, nullptr);
        ++launches;
        if (status == GS5D_OK && trial.check()) continue;
        std::printf(
            "wrong: %ldx%ldx%ldx%ldx%ld, types %d and %d, mode %d, padding %d, route %d, last %d\n",
            p.batch, p.channels, p.depth, p.height, p.width, p.volume_type, p.grid_type, p.mode,
            p.padding, p.route, last);
        std::exit(1);
    }
}

}  // namespace

int main() {
    if (!has_gpu()) return kNoGpu;
    const int64_t sizes[][3] = {{7, 11, 15}, {1, 8, 8}, {9, 14, 16},
                                {6, 1, 12},  {3, 5, 1}, {1, 1, 2}};
    int turn = 0;
    for (int32_t type : {GS5D_FP32, GS5D_FP16, GS5D_BF16}) {
        for (int64_t channels :
             {1, 2, 3, 4, 7, 12, 13, 30, 43, 64, 125}) {  // Every size of record.
            for (const auto& size : sizes) {
                ++turn;
                const gs5d_problem p{2,
                                     channels,
                                     size[0],
                                     size[1],
                                     size[2],
                                     259 + turn % 7 * 131,
                                     type,
                                     turn % 4 ? GS5D_FP32 : type,
                                     turn / 6 % 2,
                                     turn % 3,
                                     turn / 3 % 2};
                try_routes(p);
                try_routes(p, false, 1 + turn / 2 % 3);
            }
        }
    }
    // Large enough that the GPU chooses the route, and that a block takes several tiles.
    for (bool smooth : {false, true}) {
        try_routes({1, 1, 34, 36, 40, 150001}, smooth);
        try_routes({1, 3, 22, 24, 26, 120001}, smooth);
        try_routes({3, 7, 22, 24, 26, 25001}, smooth);
        try_routes({1, 31, 40, 42, 44, 36001}, smooth);
        try_routes({1, 2, 60, 62, 64, 300001}, smooth);
        try_routes({1, 1, 64, 66, 68, 200000, GS5D_FP16}, smooth);
        try_routes({1, 20, 30, 32, 34, 150000, GS5D_FP16}, smooth, 3);
        try_routes({1, 20, 1, 32, 34, 150000, GS5D_FP16}, smooth, 1);
        try_routes({1, 12, 8, 16, 16, 150001, GS5D_FP16}, smooth, 1);
    }
    try_routes({1, 140000, 1, 1, 2, 1});  // Much work, but too few points to choose a route by.
    REQUIRE(launches > 1200);
    std::printf("%d launches were right\n", launches);
}
