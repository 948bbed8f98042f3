// Every kernel against the host's arithmetic, on awkward sizes and wild coordinates. It is small
// enough to run under compute-sanitizer.
#include "support.h"

namespace {

int launches = 0;

void try_routes(gs5d_problem p, bool smooth = false) {
    Trial trial(p, smooth);
    for (p.route = GS5D_AUTO; p.route <= GS5D_PACKED; ++p.route) {
        if (gs5d_check(&p) == GS5D_CANNOT_PACK) continue;
        Memory workspace(gs5d_workspace_bytes(&p));
        REQUIRE(gs5d_launch(&p, trial.volume.address, trial.grid.address, trial.output.address,
                            workspace.address, workspace.bytes, nullptr) == GS5D_OK);
        ++launches;
        if (trial.check()) continue;
        std::printf("wrong: %ldx%ldx%ldx%ldx%ld, types %d and %d, mode %d, padding %d, route %d\n",
                    p.batch, p.channels, p.depth, p.height, p.width, p.volume_type, p.grid_type,
                    p.mode, p.padding, p.route);
        std::exit(1);
    }
}

}  // namespace

int main() {
    if (!has_gpu()) return kNoGpu;
    const int64_t sizes[][3] = {{7, 11, 15}, {1, 8, 8}, {6, 1, 12}, {3, 5, 1}, {1, 1, 2}};
    int turn = 0;
    for (int32_t type : {GS5D_FP32, GS5D_FP16, GS5D_BF16}) {
        for (int64_t channels : {1, 2, 3, 7, 13, 30, 43, 61, 125}) {  // Every size of record.
            for (const auto& size : sizes) {
                ++turn;
                try_routes({2, channels, size[0], size[1], size[2], 259 + turn % 7 * 130, type,
                            turn % 4 ? GS5D_FP32 : type, turn / 6 % 2, turn % 3, turn / 3 % 2});
            }
        }
    }
    // Large enough that the GPU chooses the route, and that a block takes several tiles.
    for (bool smooth : {false, true}) {
        try_routes({1, 1, 34, 36, 40, 150001}, smooth);
        try_routes({1, 3, 22, 24, 26, 120001}, smooth);
        try_routes({3, 7, 22, 24, 26, 25001}, smooth);
        try_routes({1, 31, 40, 42, 44, 36001}, smooth);
    }
    try_routes({1, 140000, 1, 1, 2, 1});  // Much work, but too few points to choose a route by.
    REQUIRE(launches > 450);
    std::printf("%d launches were right\n", launches);
}
