"""Keeps a model's state between calls: it creates, warm starts, saves and restores that state."""
