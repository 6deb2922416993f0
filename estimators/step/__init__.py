"""A model's structure, its `TrainState`, and the pure steps that train, evaluate and predict."""
