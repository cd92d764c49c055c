#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <gpufs.cuh>

// Each warp copies its part of a file, and counts the calls that did not move all of it. These are the calls that are
// outlined only for nvcc. One lane's branch comes before each, which must not split the warp.
static __global__ void __launch_bounds__(1024) copy(gpufs::Fs fs, int from, int to, char *scratch, int *failures) {
  const long long warps = gridDim.x * blockDim.x / 32, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const long long size = gfsize(fs, from) / warps;
  const bool leads = threadIdx.x % 32 == 0;
  if (leads) atomicAdd(failures, 2);
  const long long read = gread(fs, from, scratch + warp * size, size, warp * size);
  if (leads && read == size) atomicSub(failures, 1);
  const long long written = gwrite(fs, to, scratch + warp * size, size, warp * size);
  if (leads && written == size) atomicSub(failures, 1);
}

extern "C" int launch_copy(const std::int64_t *fs, long count, long blocks, long from, long to, char *scratch,
                           int *failures) {
  copy<<<blocks, 1024>>>(gpufs::from_python<gpufs::Fs>(fs, count), from, to, scratch, failures);
  return cudaGetLastError();
}
