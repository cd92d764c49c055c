// The host's side of gpufs.cuh, which includes it: a kernel's arguments from what Python's gpufs.to_cpp returned.

#ifndef GPUFS_HOST_CUH
#define GPUFS_HOST_CUH

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include <gpufs_build.cuh>  // The stamp of this installation, and a check of nvcc. It is written by exports.py.

namespace gpufs {
namespace detail {

// The words before those of the mount or the array itself.
enum : std::size_t { STAMP_WORD, DTYPE_WORD, PREFIX_WORDS };

inline bool takes_dtype(const Fs *, long long) { return true; }

template <class T>
bool takes_dtype(const Array<T> *, long long given) {
  const long long declared = dtype_code(static_cast<const T *>(nullptr)), any = dtype_code((const void *)nullptr);
  return declared == any || given == any || declared == given;
}

}  // namespace detail

// Return the gpufs::Fs or the gpufs::Array<T> that `count` words stand for, to pass to a kernel by value. Throw
// std::invalid_argument if they are of another kind or dtype, or from another version of gpufs than this header.
template <class Argument>
Argument from_python(const std::int64_t *words, std::size_t count) {
  if (count < detail::PREFIX_WORDS || words[detail::STAMP_WORD] != detail::STAMP)
    throw std::invalid_argument(
        "gpufs: these words are not from gpufs.to_cpp of the version that this code was built with; build it again");
  if ((count - detail::PREFIX_WORDS) * sizeof *words != sizeof(Argument))
    throw std::invalid_argument("gpufs: a gpufs::Fs takes a mount, and a gpufs::Array takes what fs.array returned");
  if (!detail::takes_dtype(static_cast<const Argument *>(nullptr), words[detail::DTYPE_WORD]))
    throw std::invalid_argument(
        "gpufs: the array's dtype is not the T of this gpufs::Array<T>; open it with that dtype, or take its bytes as "
        "integers");
  union Storage {  // An Array has no constructor on the host.
    Argument argument;
    Storage() {}
  } storage;
  std::memcpy(static_cast<void *>(&storage.argument), words + detail::PREFIX_WORDS, sizeof(Argument));
  return storage.argument;
}

}  // namespace gpufs

#endif
