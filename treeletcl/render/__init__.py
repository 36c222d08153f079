"""Cameras, the renderer and the viewer. They use a scene only as a kernel of your own would."""
