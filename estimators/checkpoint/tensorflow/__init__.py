"""Reads TensorFlow's checkpoints, and maps their names onto ours, without TensorFlow."""
