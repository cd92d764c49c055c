"""Moving a file's bytes between buffers, the cache and the server."""
