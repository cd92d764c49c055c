"""Build the extension: `python setup.py build_ext --inplace`. With no GPU, name one, as in `ARCH=sm_90`."""

import os

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

import gpufs

arch = os.environ.get("ARCH") or "sm_{}{}".format(*torch.cuda.get_device_capability())
libraries = gpufs.get_libraries(arch)

extension = CUDAExtension(
    "pooled_cuda",
    ["binding.cpp", "pool.cu"],
    include_dirs=[gpufs.get_include()],
    extra_objects=libraries,
    depends=["pool.h", *libraries],
    extra_compile_args={
        "cxx": ["-g0"],
        "nvcc": [f"-arch={arch}", "-rdc=true"],
        "nvcc_dlink": [f"-arch={arch}", "-dlink", *libraries],
    },
)
setup(name="pooled", py_modules=["pooled"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
