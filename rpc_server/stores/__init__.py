"""Where files really live. `base.Store` is the interface."""
