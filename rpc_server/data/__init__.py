"""The compiled workers that move file data, and their paths to the disk."""
