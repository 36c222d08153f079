"""Finding OpenCL runtimes and devices, building programs, and checking kernels' arguments."""
