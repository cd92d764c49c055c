"""The objects and calls that users see. `gpufs` exports the public ones; the modules themselves are private."""
