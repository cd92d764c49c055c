// Here gpufs.cuh comes before the system's headers. In launch_copy.cu it comes after.
#include "every_call.cu"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <string>

using Words = const std::int64_t *;

extern "C" int launch_every_call(Words fs, long fs_count, Words table, long table_count, const unsigned char *name,
                                 char *text, long long *results) {
  every_call<<<1, 32>>>(gpufs::from_python<gpufs::Fs>(fs, fs_count),
                        gpufs::from_python<gpufs::Array<int>>(table, table_count), name, text, results);
  return cudaGetLastError();
}

extern "C" int launch_of_array(Words table, long count, long threads, const long long *starts, const int *lengths,
                               long long *sums) {
  of_array<<<threads / 128, 128>>>(gpufs::from_python<gpufs::Array<int>>(table, count), starts, lengths, sums);
  return cudaGetLastError();
}

// Say what the host makes of the words, as an Array of float, __half or unsigned char, or as a mount.
extern "C" const char *describe(Words words, long count, long element_bytes) {
  static std::string text;
  const auto of = [](const auto &a) {
    return std::to_string(a.rows()) + " rows, " + std::to_string(a.size()) + " elements, " +
           std::to_string(a.fs().timeout_ns) + " ns";
  };
  try {
    text = element_bytes == 4   ? of(gpufs::from_python<gpufs::Array<float>>(words, count))
           : element_bytes == 2 ? of(gpufs::from_python<gpufs::Array<__half>>(words, count))
           : element_bytes == 1 ? of(gpufs::from_python<gpufs::Array<unsigned char>>(words, count))
                                : std::to_string(gpufs::from_python<gpufs::Fs>(words, count).timeout_ns) + " ns";
  } catch (const std::invalid_argument &error) {
    text = error.what();
  }
  return text.c_str();
}
