// What the two GPU tests share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "on_host.h"

#define REQUIRE(condition)                                                      \
    do {                                                                        \
        if (!(condition)) {                                                     \
            std::printf("%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            std::exit(1);                                                       \
        }                                                                       \
    } while (false)

constexpr int kNoGpu = 77;  // The exit status that CTest takes for a skip.

inline bool has_gpu() {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

// Exactly as large as asked, so that compute-sanitizer sees any overrun, and filled with NaN.
struct Memory {
    void* address = nullptr;
    size_t bytes;

    explicit Memory(size_t size) : bytes(size) {
        REQUIRE(cudaMalloc(&address, bytes) == cudaSuccess);
        REQUIRE(!bytes || cudaMemset(address, 0xff, bytes) == cudaSuccess);
    }
    Memory(const Memory&) = delete;
    ~Memory() { cudaFree(address); }
};

template <class T>
void upload_as(std::vector<float>& values, Memory& memory) {
    std::vector<T> narrow(values.begin(), values.end());
    values.assign(narrow.begin(), narrow.end());  // The reference starts from the same numbers.
    REQUIRE(cudaMemcpy(memory.address, narrow.data(), memory.bytes, cudaMemcpyDefault) == 0);
}

template <class T>
std::vector<float> download_as(const Memory& memory) {
    std::vector<T> narrow(memory.bytes / sizeof(T));
    REQUIRE(cudaMemcpy(narrow.data(), memory.address, memory.bytes, cudaMemcpyDefault) == 0);
    return {narrow.begin(), narrow.end()};
}

// A problem's tensors on the GPU, with its answer. The grid's points lie in and around the volume,
// at random or along a line, and every eleventh coordinate is NaN, infinite or huge.
struct Trial {
    gs5d_problem p;
    gs5d_layout layout;
    Memory volume, grid, output;
    std::vector<float> expected;

    static size_t bytes(int32_t type) { return type == GS5D_FP32 ? 4 : 2; }

    explicit Trial(const gs5d_problem& problem, bool smooth = false, bool volume_last = false,
                   bool output_last = false)
        : p(problem),
          volume(p.batch * p.channels * p.depth * p.height * p.width * bytes(p.volume_type)),
          grid(p.batch * p.points * 3 * bytes(p.grid_type)),
          output(p.batch * p.channels * p.points * bytes(p.volume_type)),
          expected(p.batch * p.channels * p.points) {
        static std::mt19937 engine;
        std::uniform_real_distribution<float> uniform(-1.3f, 1.3f);
        const float wild[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 5e9f, -5e9f};
        std::vector<float> voxels(volume.bytes / bytes(p.volume_type)),
            points(p.batch * p.points * 3);
        for (float& value : voxels) value = uniform(engine);
        for (size_t i = 0; i < points.size(); ++i) {
            const float tame = smooth ? 2.6f * i / points.size() - 1.3f : uniform(engine);
            points[i] = i % (smooth ? 101 : 11) ? tame : wild[i % 7];
        }
        upload(voxels, volume, p.volume_type);
        upload(points, grid, p.grid_type);
        sample_on_host(p, voxels.data(), points.data(), expected.data());
        const int64_t size = p.depth * p.height * p.width, x = volume_last ? p.channels : 1;
        layout = {
            {p.channels * size, volume_last ? 1 : size, x * p.height * p.width, x * p.width, x},
            {3 * p.points, 3, 1},
            output_last};
        if (volume_last) upload(voxels = channels_last(voxels, size), volume, p.volume_type);
        if (output_last) expected = channels_last(expected, p.points);
    }

    std::vector<float> channels_last(const std::vector<float>& planes, int64_t size) const {
        std::vector<float> turned(planes.size());
        for (size_t i = 0; i < planes.size(); ++i) {
            const int64_t plane = i / size;
            turned[(plane / p.channels * size + i % size) * p.channels + plane % p.channels] =
                planes[i];
        }
        return turned;
    }

    static void upload(std::vector<float>& values, Memory& memory, int32_t type) {
        if (type == GS5D_FP32) upload_as<float>(values, memory);
        if (type == GS5D_FP16) upload_as<__half>(values, memory);
        if (type == GS5D_BF16) upload_as<__nv_bfloat16>(values, memory);
    }

    // Whether the output is right. It is spoilt afterwards, so that the next run must write it all.
    bool check() {
        REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
        const std::vector<float> found = p.volume_type == GS5D_FP32 ? download_as<float>(output)
                                         : p.volume_type == GS5D_FP16
                                             ? download_as<__half>(output)
                                             : download_as<__nv_bfloat16>(output);
        REQUIRE(!output.bytes || cudaMemset(output.address, 0xff, output.bytes) == cudaSuccess);
        const float limits[] = {1e-6f, 0x1p-10f, 0x1p-7f};  // For the halves, one step at 1.
        for (size_t i = 0; i < found.size(); ++i) {
            if (!(std::fabs(found[i] - expected[i]) <= limits[p.volume_type])) return false;
        }
        return true;
    }
};
