"""Requests to the server, and the waits that can end in an error."""
