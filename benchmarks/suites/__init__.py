"""Each module has `run(bench)`, which yields tables."""
