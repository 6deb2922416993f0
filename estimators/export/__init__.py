"""Writes and loads exports: folders that predict from raw features, without the model's code.

Its functions import JAX only when they need it, so that `is_export` is cheap.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
