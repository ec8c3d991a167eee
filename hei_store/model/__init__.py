"""Plain data and the checks on it. Nothing here reads a file or compiles a kernel."""
