// A pooled look-up in a table that stays in its file. A warp sums each bag, and its lanes read a row each.

#include <gpufs.cuh>

#include "pool.h"

namespace {

constexpr int LANES = 32, WARPS = 4;
constexpr int STAGE_FLOATS = 2048;  // Each warp's shared memory.

// The bounds keep the kernel within the registers that a block of this size can have.
__global__ void __launch_bounds__(WARPS * LANES)
    pool(gpufs::Array<float> table, const std::int64_t *ids, std::int64_t bags, std::int64_t bag_size, int width,
         float *out) {
  __shared__ __align__(16) float stages[WARPS][STAGE_FLOATS];
  const int lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
  const std::int64_t bag = (std::int64_t)blockIdx.x * WARPS + warp;
  if (bag >= bags) return;
  float *stage = stages[warp], *sums = out + bag * width;
  const int rows_at_once = min(LANES, STAGE_FLOATS / width);

  for (int column = lane; column < width; column += LANES) sums[column] = 0;
  for (std::int64_t first = 0; first < bag_size; first += rows_at_once) {
    long long result = 0;
    if (lane < rows_at_once && first + lane < bag_size)
      result = gread_row(table.fs(), table, ids[bag * bag_size + first + lane], stage + lane * width,
                         width * sizeof(float));
    __syncwarp();
    // A row that failed is left out, and fs.synchronize() raises its error.
    const unsigned rows_read = __ballot_sync(~0u, result > 0);
    for (int column = lane; column < width; column += LANES) {
      float sum = sums[column];
      for (int row = 0; row < rows_at_once; row++)
        if (rows_read >> row & 1) sum += stage[row * width + column];
      sums[column] = sum;
    }
    __syncwarp();
  }
}

}  // namespace

void launch_pool(const std::vector<std::int64_t> &table, const std::int64_t *ids, std::int64_t bags,
                 std::int64_t bag_size, std::int64_t width, float *out, cudaStream_t stream) {
  const auto array = gpufs::from_python<gpufs::Array<float>>(table.data(), table.size());
  if (width < 1 || width > STAGE_FLOATS || array.size() != array.rows() * width)
    throw std::invalid_argument("width must be that of the table's rows, and from 1 to 2048");
  if (bags > 0) pool<<<(bags + WARPS - 1) / WARPS, WARPS * LANES, 0, stream>>>(array, ids, bags, bag_size, width, out);
}
