"""Sources to a scene file, in bounded memory: an external sort by Morton key, then a bottom-up build.

    sources
       |  intake           reads each source once
    pieces                 arrays of points, voxels or triangles. Their bounds fix the `grid`
       |  shards           gives each point and voxel its key; `voxelize` does so for triangles
    shards                 sorted records. A record is a key and a value, and many may fall in one voxel
       |  partition        cuts space by how many records lie where
    batches                a range of keys each, so a slice of every shard
       |  merging          makes one voxel of the records with each key
       |  assembly         grows each batch into subtrees and packs them, and then the nodes above
    treelets

Between steps the arrays wait in `scratch`. For a solid build, `bodies` and `interior` find the inside.
`pipeline` runs the steps, on `workers`.
"""
