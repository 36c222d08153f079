"""The tree and its file: node layout, packing and decoding. Nothing here uses OpenCL.

Voxels become treelets in these steps. The builder runs them on each batch, and an edit on what it changed::

    voxels
       |  keys.encode, keys.sort   a key has 6 bits a level, the cell's number, so sorting groups siblings
    a `Run` of level 0
       |  runs.parents             once a level: keys with the same ``key >> 6`` make a node, and each sets
       |                           bit ``key & 63`` of its mask. A node of equal voxels drops its children
    a `Run` with all its levels
       |  cutting                  cuts each level into segments that fill treelets, sized by `encoding`
    segments
       |  packing                  writes the treelets, children first, in the bytes of `layout`
    treelets                       `levels` and `decoding` read them back

Two words have two senses. In a treelet, a *run* is the entries of one segment, while a `Run` in memory also
has all the levels below. A *packed run* is a bit-packed one, while to `pack` is to make any treelets.
"""
