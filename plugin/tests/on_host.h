// The kernel's own arithmetic, run on the CPU in fp32. The Python tests hold it to torch.
#pragma once

#include "../src/coordinates.h"

inline void sample_on_host(const gs5d_problem& p, const float* volume, const float* grid,
                           float* output) {
    const gs5d::Space space = gs5d::space_of(p);
    for (int64_t i = 0; i < p.batch * p.points; ++i) {
        float at[3] = {grid[3 * i], grid[3 * i + 1], grid[3 * i + 2]};
        gs5d::locate(space, at);
        gs5d::Neighbours<int64_t> around[3];
        for (int axis = 0; axis < 3; ++axis) {
            around[axis] = gs5d::neighbours<int64_t>(space, axis, at[axis], p.mode == GS5D_NEAREST);
        }
        for (int64_t channel = 0; channel < p.channels; ++channel) {
            const int64_t plane = i / p.points * p.channels + channel;
            const float* source = volume + plane * p.depth * p.height * p.width;
            output[plane * p.points + i % p.points] =
                gs5d::sample(around, [&](int64_t x, int64_t y, int64_t z) {
                    return source[(z * p.height + y) * p.width + x];
                });
        }
    }
}
