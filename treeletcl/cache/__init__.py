"""Which page is in which slot: requests, background reads, pins, eviction and budgets. Knows no voxels."""
