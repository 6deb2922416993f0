"""Runs a trained model over an input, to evaluate it or to predict."""
