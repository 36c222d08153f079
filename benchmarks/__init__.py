"""Side-by-side measurements. ``python -m benchmarks`` runs them all and rewrites docs/performance.md."""
