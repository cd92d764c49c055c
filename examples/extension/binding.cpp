// PyTorch's side of the extension: it checks the tensors, and launches on the current stream.

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/utils/pybind.h>

#include "pool.h"

static at::Tensor pool(const std::vector<std::int64_t> &table, const at::Tensor &ids, std::int64_t width) {
  if (!ids.is_cuda() || ids.get_device() != c10::cuda::current_device() || ids.scalar_type() != at::kLong ||
      ids.dim() != 2)
    throw std::invalid_argument("ids must be a 2-D int64 tensor on the table's GPU");
  const at::Tensor dense = ids.contiguous();
  at::Tensor out = at::empty({ids.size(0), width}, ids.options().dtype(at::kFloat));
  launch_pool(table, dense.data_ptr<std::int64_t>(), ids.size(0), ids.size(1), width, out.data_ptr<float>(),
              c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("pool", pool, pybind11::call_guard<pybind11::gil_scoped_release>());
}
