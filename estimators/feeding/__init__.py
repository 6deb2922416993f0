"""Turns any input into batches on the devices."""
