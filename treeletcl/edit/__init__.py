"""Changing a scene on the host: brushes, rewriting the treelets that they touch, undo, and saving."""
