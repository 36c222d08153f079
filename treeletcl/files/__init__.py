"""Paths and URLs, safe writes, temporary files and batched reads."""
