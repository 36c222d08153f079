"""Render depth maps for a batch of poses and intrinsics, from PyTorch tensors into a tensor.

With CUDA on an NVIDIA device the rays and the depths never touch the host.

    python examples/depth_batch.py [scene.tlt]
"""

import sys

import torch
from PIL import Image

import treeletcl as tcl
from treeletcl.builder.landscape import landscape


def depth_maps(scene, poses, intrinsics, size):
    """Return (n, height, width) depths along each camera's axis, and inf where a pixel sees nothing.

    `poses` are (n, 4, 4) from camera to world, and `intrinsics` (n, 3, 3), as in OpenCV.
    """
    u, v = torch.meshgrid(*(torch.arange(side, device=poses.device) + 0.5 for side in size), indexing="xy")
    pixels = torch.stack([u, v, torch.ones_like(u)], dim=-1).to(poses.dtype)
    # Each direction has a z of 1 in its camera, so a hit's t is its depth.
    directions = torch.einsum("nij,hwj->nhwi", poses[:, :3, :3] @ intrinsics.inverse(), pixels)
    return torch.as_tensor(scene.cast(poses[:, None, None, :3, 3], directions).t)


def orbit(scene, count):
    """Return poses that look at the scene from all round."""
    poses = torch.eye(4).repeat(count, 1, 1)
    for index, pose in enumerate(poses):
        camera = tcl.Camera.framing(scene, azimuth=360 * index / count, elevation=35)
        pose[:3, :3], pose[:3, 3] = torch.tensor(camera.axes(scene.info.up).T), torch.tensor(camera.eye)
    return poses


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else tcl.build(landscape(512), "land.tlt").path
    device = "cuda" if torch.cuda.is_available() else "cpu"
    intrinsics = torch.tensor([[580.0, 0, 160], [0, 580, 120], [0, 0, 1]], device=device).expand(4, 3, 3)
    with tcl.open(path) as scene:
        depths = depth_maps(scene, orbit(scene, 4).to(device), intrinsics, (320, 240))
    near, far = depths.min(), depths[depths.isfinite()].max()
    shades = (255 - 215 * (depths - near) / (far - near)).clamp(min=0).to(torch.uint8)
    Image.fromarray(torch.cat(list(shades), dim=1).cpu().numpy()).save("depths.png")
    print(f"{tuple(depths.shape)} depths on {depths.device}, from {near:.1f} to {far:.1f}; see depths.png")
