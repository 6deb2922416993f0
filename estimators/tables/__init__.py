"""Stores embedding tables, and gathers and writes back the rows that a batch names."""
