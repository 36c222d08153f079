"""Arrays of other libraries, through DLPack. CUDA tensors reach an NVIDIA device directly."""
