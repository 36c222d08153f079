"""An open scene: queries, edits, and kernels of your own."""

from treeletcl.scene.scene import Scene, open

__all__ = ["Scene", "open"]
