"""Feeds the steps: encodes any input into batches, and sends them to the devices ahead of time."""
