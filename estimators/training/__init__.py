"""The training loop, and the hooks that watch and steer it."""
