"""Sessions, the private and the shared server, and the requests for names and opens."""
