"""What a `model_fn` makes of its features, as pure functions on the device."""
