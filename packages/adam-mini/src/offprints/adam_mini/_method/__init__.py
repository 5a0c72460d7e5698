"""The optimiser, its plan of blocks, and its kernels."""
