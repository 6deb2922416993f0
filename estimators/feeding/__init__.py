"""Takes any input to the steps: reads its features and labels, and sends batches ahead.

It reads new input as the training data was read, warns of features that are always missing, and
in a cluster keeps the processes in step.
"""
