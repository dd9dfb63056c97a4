"""Generates kernels for this machine's CPU with LLVM."""
