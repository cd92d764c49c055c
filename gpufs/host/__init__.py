"""A mount's working parts in the user's process: its memory, its link to the server, and its host calls."""
