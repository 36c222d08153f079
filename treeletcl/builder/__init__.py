"""Sources to a scene file, in bounded memory.

`intake` reads the sources once, and their bounds fix the `grid`. Then `shards` and `voxelize` turn them
into sorted records, `partition` cuts space by how many records lie where, and for each part `merging`
makes the voxels and `assembly` the treelets. `pipeline` runs these steps.
"""
