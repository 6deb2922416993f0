"""Feature columns, `train` and `evaluate`, in one sparse jitted JAX step."""
