"""Benchmarks. Run them with `python -m benches`."""
