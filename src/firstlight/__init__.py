"""A drop-in compiler for PyTorch."""
