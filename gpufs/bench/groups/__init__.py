"""The benchmarks. Each is a function that takes the harness and yields rows of results."""
