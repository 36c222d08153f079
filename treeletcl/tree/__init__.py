"""The tree and its file: node layout, packing and decoding. Nothing here uses OpenCL."""
