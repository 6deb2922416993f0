"""Tables for a CPU: the host finds a batch's distinct ids, and Numba kernels move their rows."""
