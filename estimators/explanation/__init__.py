"""Says why a model predicts what it does, by field.

The model is a black box. Its input fields are moved between rows before they are encoded, so every
column that is made from a field sees the change.
"""
