"""What the benchmarks share: listing cases, timing them, and turning the results into the docs' tables."""
