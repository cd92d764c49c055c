"""What runs on the GPU, in layers: codes < values < layout < warp < rpc < tables < sources < io < files < entry.

Everything here is Numba device code over the primitives of `warp`, and the simulator runs the same source. Two rules
keep them alike: every value is an int64 that never overflows, and only a primitive touches memory or another lane.

Each function's decorator says who calls it: any lane on its own (`by_lane`), the lanes of `fs.team` together
(`by_team`), or all 32 lanes together (`by_warp`). In the last two, an argument or a result is the same in every lane
unless it is said to be *per-lane*.
"""
