"""Presents a model's results: regression errors, and an HTML page of charts and explanations."""
