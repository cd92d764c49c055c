"""The work of a training step, and the peers that keep its whole table in pinned host memory."""
