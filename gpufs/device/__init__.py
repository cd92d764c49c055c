"""What runs on the GPU, in layers: primitives < copy < ring < cache < files < calls.

Everything here is Numba device code over `primitives`, and the simulator runs the same source. Two rules keep the two
alike: every value is an int64 that never overflows, and nothing but a primitive touches memory or another lane.

Each function says who calls it. *Per lane*: any lane, on its own. *Per warp*: all 32 lanes together. *Per team*: the
lanes of `fs.team` together, which may be any. In the last two, an argument or a result is the same in every lane unless
it is said to be the lane's own.
"""
