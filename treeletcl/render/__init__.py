"""Cameras, the renderer and the viewer. They use a scene only through the public kernel interface.

`renderer` decides which samples to draw, and `passes` launches the kernels of each. Those take the camera and
the `style` as one struct (`view`), and colours and opacities as tables (`materials`). `viewer` connects a
canvas to a `stage`, which has the camera's `controls`, the editing `tools` and the `status` panels.
"""
