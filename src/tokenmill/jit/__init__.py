"""Compiling kernels, keeping their machine code, and the vector operations that they use."""
