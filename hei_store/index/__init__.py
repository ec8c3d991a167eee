"""The index of a stored collection: its copy in memory, and its upkeep in the file."""
