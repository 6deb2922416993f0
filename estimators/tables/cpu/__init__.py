"""Tables whose distinct ids the host finds, and the kernels that make them fast on a CPU."""
