// The GPU that a call runs on, and queueing a kernel there.
#pragma once

#include "plain.cuh"

namespace gs5d {

struct Device {
    cudaStream_t stream = nullptr;
    int multiprocessors = 0, l2_bytes = 0;
    bool overlaps = false;  // Whether a kernel may start before the last has finished.

    // `overlaps` depends on what the code was compiled for: PTX for an older GPU has no wait in it.
    // Asking takes microseconds, so the answer is kept.
    template <class T>
    cudaError_t describe() {
        thread_local int known_index = -1;
        thread_local Device known;
        int index = 0, driver = 0;
        if (const cudaError_t error = cudaGetDevice(&index)) return error;
        if (index != known_index) {
            cudaFuncAttributes code{};
            if (const cudaError_t error = cudaFuncGetAttributes(&code, plain<T>)) return error;
            cudaDeviceGetAttribute(&known.multiprocessors, cudaDevAttrMultiProcessorCount, index);
            cudaDeviceGetAttribute(&known.l2_bytes, cudaDevAttrL2CacheSize, index);
            cudaDriverGetVersion(&driver);
            const bool graphs_can_hold_it = std::min(driver, CUDART_VERSION) >= 12030;
            known.overlaps = code.ptxVersion >= 90 && graphs_can_hold_it;
            known_index = index;
        }
        known.stream = stream;
        *this = known;
        return cudaSuccess;
    }

    cudaError_t queue(void (*kernel)(Job), dim3 blocks, int threads, size_t shared_bytes,
                      const Job& job) const {
        cudaLaunchAttribute early{};
        early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        early.val.programmaticStreamSerializationAllowed = 1;
        const cudaLaunchConfig_t config{blocks, dim3(threads), shared_bytes,
                                        stream, &early,        overlaps};
        return cudaLaunchKernelEx(&config, kernel, job);
    }
};

}  // namespace gs5d
