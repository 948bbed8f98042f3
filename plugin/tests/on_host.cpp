// The host arithmetic as a library, for tests/kernel/test_kernel_on_host.py.
#include "on_host.h"

#include "../src/plan.h"

extern "C" float scattered_rows(const gs5d_problem* p) { return gs5d::scattered_rows(*p); }

extern "C" void sample(const gs5d_problem* p, const float* volume, const float* grid,
                       float* output) {
    sample_on_host(*p, volume, grid, output);
}

// Along x: the window's first voxel and two weights, then the neighbours' first and two weights,
// with 0 for a neighbour that is outside.
extern "C" void taps(const gs5d_problem* p, float coordinate, double* found) {
    const gs5d::Space space = gs5d::space_of(*p);
    float at[3] = {coordinate};
    gs5d::locate(space, at);
    const gs5d::Window window = gs5d::window(space, 0, at[0]);
    const auto around = gs5d::neighbours<int32_t>(space, 0, at[0], false);
    found[0] = window.first;
    found[3] = around.first;
    for (int side = 0; side < 2; ++side) {
        found[1 + side] = window.weight[side];
        found[4 + side] = around.inside[side] ? around.weight[side] : 0;
    }
}
