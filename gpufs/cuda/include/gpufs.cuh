// gpufs for CUDA C++. Compile code that includes it with gpufs.RawKernel or gpufs.RawModule, or with nvcc: see
// gpufs.get_include.
//
// Each call returns a count or a negative errno, and means what the Python call of its name does, with a pointer and a
// size in bytes for `buf`. A path is a NUL-terminated string. Like the flags and the errnos, the calls can be named
// with the namespace or without it.

#ifndef GPUFS_CUH
#define GPUFS_CUH

#ifndef __CUDACC__
#error "gpufs.cuh is CUDA C++: include it in a .cu file"
#endif

#include <gpufs_entries.cuh>  // Fs, the constants and the library's entries, written by header.py.

#define GPUFS_CALL __device__ __forceinline__

namespace gpufs {

// What `gmmap` returns.
template <class T>
struct View {
  T *data;
  long long status;  // The size in bytes, 0 at the end of the file, or an errno.

  GPUFS_CALL long long size() const { return status > 0 ? status / (long long)sizeof(T) : 0; }
  GPUFS_CALL T &operator[](long long index) const { return data[index]; }
};

namespace detail {

// An argument that must be a whole number: C++ would quietly cut a float down to one.
struct Integer {
  long long value;

  template <class T, class = decltype(T() % 1)>
  GPUFS_CALL Integer(T number) : value(number) {}
  GPUFS_CALL operator long long() const { return value; }
};

struct Path {
  long long address, size_bytes;

  GPUFS_CALL Path(const char *text) : address((long long)text), size_bytes(0) {
    while (size_bytes < PATH_BYTES && text[size_bytes]) size_bytes++;
  }
  GPUFS_CALL Path(const unsigned char *text) : Path((const char *)text) {}
};

// A row call's buffer, with the code of its elements' type. `Void` is const if the call only reads it.
template <class Void>
struct Row {
  long long address, dtype;

  GPUFS_CALL Row(Void *data) : address((long long)data), dtype(dtype_code(data)) {}
  template <class T>
  GPUFS_CALL Row(T *data) : address((long long)static_cast<Void *>(data)), dtype(dtype_code(data)) {}
};

// The lanes that arrive together with the same mount.
GPUFS_CALL unsigned arrived_team(const Fs &fs) { return __match_any_sync(__activemask(), fs.state); }

}  // namespace detail

using detail::Integer;
using detail::Path;

#include <gpufs_calls.cuh>  // Each call but gmmap, written by header.py from the declarations in calls.py.

template <class T = unsigned char>
GPUFS_CALL View<T> gmmap(const Fs &fs, Integer fd, Integer offset, Integer nbytes, Integer prot = PROT_READ) {
  const long long result = entries::gmmap(fs, fd, offset, nbytes, prot, sizeof(T));
  if (result <= 0) return {nullptr, result};
  return {(T *)(fs.pages + (result >> detail::SIZE_BITS)), result & ((1 << detail::SIZE_BITS) - 1)};
}

template <class T>
GPUFS_CALL int gmsync(const Fs &fs, const View<T> &view) {
  return gmsync(fs, view.data, view.status);
}

template <class T>
GPUFS_CALL int gmunmap(const Fs &fs, const View<T> &view) {
  return gmunmap(fs, view.data, view.status);
}

template <class T>
class Cursor;

// A file's bytes as elements of the type T, which any lane may read. A kernel's parameter of this type takes what
// `fs.array` returned, and counts its elements flat, in C order. The launch checks a float T against the dtype.
template <class T>
class Array {
 public:
  // `count` elements from the byte `offset` of an open file.
  GPUFS_CALL Array(const Fs &fs, Integer fd, Integer offset, Integer count)
      : of_{0, fd, offset, count * (long long)sizeof(T), 0}, fs_(fs) {}

  __host__ GPUFS_CALL long long size() const { return of_.size_bytes / (long long)sizeof(T); }
  __host__ GPUFS_CALL long long rows() const { return of_.rows; }
  __host__ GPUFS_CALL long long handle() const { return of_.handle; }
  __host__ GPUFS_CALL const Fs &fs() const { return fs_; }

  // One element, looked up anew. After an error, which the host raises, it is all zeros.
  GPUFS_CALL const T operator[](Integer index) const {
    Element element;
    move(detail::NONE, false, index, element);
    return element.value;
  }

  GPUFS_CALL Cursor<T> cursor() const & { return Cursor<T>(*this); }
  void cursor() const && = delete;  // It would outlive its Array.

 private:
  friend class Cursor<T>;

  union Element {
    T value;
    unsigned char bytes[sizeof(T)];

    GPUFS_CALL Element() {}
  };

  GPUFS_CALL long long move(long long held, bool holds, long long index, Element &element) const {
    return entries::move_cursor(fs_, detail::arrived_team(fs_), of_.fd, held, holds, (long long)element.bytes,
                                of_.offset, sizeof(T), size(), index);
  }

  detail::ArrayArgument of_;
  Fs fs_;
};

// One lane's place in an Array. It keeps the page of the last element in the cache, so that its neighbours are plain
// loads. It must end before its Array does, and before its file is closed.
template <class T>
class Cursor {
 public:
  GPUFS_CALL explicit Cursor(const Array<T> &array) : array_(array) {}
  Cursor(const Cursor &) = delete;
  Cursor &operator=(const Cursor &) = delete;
  GPUFS_CALL ~Cursor() { release(); }

  GPUFS_CALL long long size() const { return array_.size(); }

  GPUFS_CALL const T operator[](Integer index) {
    if ((unsigned long long)index.value - first_ >= count_) {
      typename Array<T>::Element element;
      const long long result = array_.move(frame_, array_.of_.offset % alignof(T) == 0, index, element);
      frame_ = detail::NONE, count_ = 0;
      if (result <= 0) return element.value;
      hold(result >> detail::SIZE_BITS, result & ((1 << detail::SIZE_BITS) - 1), index);
    }
    return elements_[index - first_];
  }

  // Let the page go now. The next access looks it up anew.
  GPUFS_CALL void release() {
    if (frame_ != detail::NONE) entries::end_cursor(array_.fs_, detail::arrived_team(array_.fs_), frame_);
    frame_ = detail::NONE, count_ = 0;
  }

 private:
  // Note the whole elements around this one, in a page that has so many of the file's bytes.
  GPUFS_CALL void hold(long long frame, unsigned page_bytes, long long index) {
    const Fs &fs = array_.fs_;
    const unsigned place = array_.of_.offset + index * sizeof(T) & (1 << fs.page_shift) - 1;
    const unsigned before = min(index, (long long)(place / sizeof(T)));
    frame_ = frame;
    first_ = index - before;
    count_ = before + min(size() - index, (long long)((page_bytes - place) / sizeof(T)));
    elements_ = (const T *)(fs.pages + (frame << fs.page_shift) + place) - before;
  }

  const Array<T> &array_;
  const T *elements_ = nullptr;
  long long frame_ = detail::NONE, first_ = 0;
  unsigned count_ = 0;
};

template <class T>
GPUFS_CALL long long gread_row(const Fs &fs, const Array<T> &a, Integer i, detail::Row<void> buf, Integer nbytes) {
  return gread_row(fs, a.handle(), i, buf, nbytes);
}

template <class T>
GPUFS_CALL long long gwrite_row(const Fs &fs, const Array<T> &a, Integer i, detail::Row<const void> buf,
                                Integer nbytes) {
  return gwrite_row(fs, a.handle(), i, buf, nbytes);
}

}  // namespace gpufs

using gpufs::gmmap;  // The other calls are found through their first argument, but a template's name must be known.

#undef GPUFS_CALL

#ifndef __CUDACC_RTC__
#include <gpufs_host.cuh>
#endif

#endif
