"""An MLP in Numba kernels, for the CPU."""
