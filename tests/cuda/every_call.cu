#include <gpufs.cuh>

// One warp makes every call, and `results` gets what each returned.
extern "C" __global__ void every_call(gpufs::Fs fs, gpufs::Array<int> table, const unsigned char *name, char *text,
                                      long long *results) {
  __shared__ char shared[16];
  char own[3] = {'d', 0, 0};
  const int lane = threadIdx.x;
  *results++ = gmkdir(fs, own);
  const int fd = gpufs::gopen(fs, name, O_RDWR | gpufs::O_CREAT);
  *results++ = gwrite(fs, fd, "hello, world", 12, 0);
  *results++ = gappend(fs, fd, "!?", 2);
  *results++ = gftruncate(fs, fd, 13);
  *results++ = gfsize(fs, fd);
  auto [view, status] = gmmap<char>(fs, fd, 0, 5, PROT_READ | PROT_WRITE);
  if (lane == 0) view[0] = 'H';
  *results++ = status;
  *results++ = gmsync(fs, view, status);
  *results++ = gmunmap(fs, view, status);
  const auto words = gmmap<int>(fs, fd, 4, 100);
  *results++ = words.size();
  *results++ = gmunmap(fs, words);
  if (lane == 3) gscatter(fs, fd, "W", 1, 7);
  __syncwarp();
  *results++ = gprefetch(fs, fd, 0, 13);
  *results++ = gread(fs, fd, shared, 16, 0);
  if (lane < 13 && ggather(fs, fd, own, 1, lane) == 1 && own[0] == shared[lane]) text[lane] = own[0];
  __syncwarp();
  *results++ = gappend_lane(fs, fd, own, 0);
  *results++ = gfsync(fs, fd);
  *results++ = gclose(fs, fd);
  *results++ = grename(fs, name, "d/é");
  *results++ = glistdir(fs, "d", 0, text + 13, 8);
  *results++ = gunlink(fs, "old");
  *results++ = gopen(fs, "old", O_RDONLY) == -ENOENT;
  int row[2];
  if (lane < table.rows() && gread_row(fs, table, lane, row, sizeof row) == sizeof row) {
    row[0] += table[2 * lane + 1];
    gwrite_row(fs, table, lane, row, sizeof row);
  }
}

// Lane `i` adds up `lengths[i]` elements from `starts[i]`. Keep the `abs` in the loop's condition: CUDA 13's assembler
// moves it above its load if the cursor's slow path has one branch more.
template <class T>
__device__ void add_up(const gpufs::Array<T> &array, const long long *starts, const int *lengths, long long *sums) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (lengths[thread] == 0) return;
  auto elements = array.cursor();
  for (int step = 0; step < abs(lengths[thread]); step++)
    sums[thread] += (step + 1) * (long long)elements[starts[thread] + (lengths[thread] < 0 ? -step : step)];
}

struct Triple {
  int parts[3];
  __device__ operator long long() const { return parts[0] + 2ll * parts[1] + 3ll * parts[2]; }
};

template <class T>
__global__ void of_array(gpufs::Array<T> array, const long long *starts, const int *lengths, long long *sums) {
  add_up(array, starts, lengths, sums);
}

extern "C" __global__ void of_file(gpufs::Fs fs, int fd, long long offset, long long count, const long long *starts,
                                   const int *lengths, long long *sums) {
  add_up(gpufs::Array<int>(fs, fd, offset, count), starts, lengths, sums);
}
