"""What callers pass in: voxels, points, meshes, shapes and filters, and the rules for their values."""
