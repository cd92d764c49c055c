"""Where the bytes of a miss come from. `miss` is the interface, and each other module is one kind of source."""
