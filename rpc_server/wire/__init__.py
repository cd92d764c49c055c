"""The protocol, its messages, the client, and the helpers that both sides use. A mount imports nothing else."""
