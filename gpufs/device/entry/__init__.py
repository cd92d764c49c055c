"""What kernels and the host call. Each entry checks its arguments and reports its errors."""
