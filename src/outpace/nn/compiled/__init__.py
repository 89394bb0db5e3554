"""MLPs and the built-in CNNs in Numba kernels, for the CPU."""
