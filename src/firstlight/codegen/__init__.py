"""LLVM text for kernels, and the JIT that turns it into machine code."""
