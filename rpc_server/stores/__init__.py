"""Where files really live."""
