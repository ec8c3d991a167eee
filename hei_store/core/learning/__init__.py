"""Learning a generation from some rows, and encoding rows with it."""
