// All that the CUDA file and PyTorch's side share, so that neither needs the other's headers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

// Queue a kernel that sets out[b] to the sum of the table's rows ids[b, :]. `table` is from gpufs.to_cpp.
void launch_pool(const std::vector<std::int64_t> &table, const std::int64_t *ids, std::int64_t bags,
                 std::int64_t bag_size, std::int64_t width, float *out, cudaStream_t stream);
