"""The host process that does gpufs's real I/O. It imports neither `gpufs` nor CUDA, and has no public names."""
