"""Lets `pickle` copy the code in a model, such as an optimizer. No stored format uses it."""

import io
import pickle
import pkgutil
from typing import Any

import cloudpickle
import jax


class WithCode:
    """Wraps a value that may hold closures and lambdas. It unpickles as the value itself."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO()).dump(self._value)
        return pickle.loads, (file.getvalue(),)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # JAX pickles an activation by value, and a checkpoint would not recognize the copy.
        for module in (jax.nn, jax.numpy) if callable(value) else ():
            name = getattr(value, "__name__", None)
            if isinstance(name, str) and vars(module).get(name) is value:
                return pkgutil.resolve_name, (f"{module.__name__}:{name}",)
        return super().reducer_override(value)
