"""Spare each Python that a quick run starts the collections of its imports and its exit, which are 40% of its time."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
