"""Moving small rows by `memcpy`, through mappings of their files: a few system calls a request, and none a row."""
