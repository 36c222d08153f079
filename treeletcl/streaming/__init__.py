"""Keeping the treelets that rays need in a slot pool: the page table, requests and eviction."""
