"""What the benchmarks of serving share: a paged KV cache, and the peer that fills and saves it."""
