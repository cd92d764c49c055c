"""The tables in GPU memory: cache frames, dirty masks, inodes and descriptors."""
