"""What the ready-made `model_fn`s share."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax

from estimators.errors import ConfigError, suggest
from estimators.heads import ModeKeys

Params = Mapping[str, Any]
Product = Callable[[jax.Array], jax.Array]
Activation = str | Callable[[jax.Array], jax.Array] | None

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **{
        name: getattr(jax.nn, name)
        for name in ("elu", "gelu", "leaky_relu", "relu", "relu6", "selu", "sigmoid", "silu")
    },
    "softplus": jax.nn.softplus,
    "swish": jax.nn.silu,
    "tanh": jax.nn.tanh,
}


def require(params: Params, *keys: str) -> list[Any]:
    for key in keys:
        if key not in params:
            raise ConfigError(f"This `model_fn` needs `params[{key!r}]`. Given: {sorted(params)}.")
    return [params[key] for key in keys]


def activation(given: Activation) -> Callable[[jax.Array], jax.Array]:
    """Returns the JAX function for a name, a function, TensorFlow's function, or `None`."""
    if str(getattr(given, "__module__", "")).startswith(("tensorflow", "keras")):
        given = getattr(given, "__name__", type(given).__name__)
        if given == "leaky_relu":
            warnings.warn(
                "TensorFlow's `leaky_relu` is run as JAX's, whose slope is 0.01, not 0.2. For 0.2, "
                "pass `functools.partial(jax.nn.leaky_relu, negative_slope=0.2)`.",
                stacklevel=2,
            )
    if given is None or callable(given):
        return given or (lambda x: x)
    if not isinstance(given, str) or given not in ACTIVATIONS:
        raise ConfigError(f"There is no activation {given!r}. {suggest(given, ACTIVATIONS)}")
    return ACTIVATIONS[given]


def check_units(argument: str, given: Iterable[int]) -> list[int]:
    units = list(given) if isinstance(given, Iterable) else None
    if units is None or not all(hasattr(size, "__index__") and size > 0 for size in units):
        raise ConfigError(
            f"`{argument}` must be a list of layer sizes, not {given!r}.", argument=argument
        )
    return [int(size) for size in units]


def check_dropout(dropout: float | None) -> float | None:
    if dropout is not None and not (hasattr(dropout, "__float__") and 0 <= dropout < 1):
        raise ConfigError(
            f"`dropout` is the share to drop, from 0 to below 1, not {dropout!r}.",
            argument="dropout",
        )
    return dropout


def dense(x: jax.Array, units: int, name: str, product: Product | None = None) -> jax.Array:
    """Applies a dense layer. `product` takes its kernel, and stands in for `x @ kernel`."""
    dot = product and (lambda _, kernel, *__, **___: product(kernel))
    initializer = nn.initializers.glorot_uniform()
    return nn.Dense(units, kernel_init=initializer, dot_general=dot, name=name)(x)


def hidden_layers(
    x: jax.Array, mode: ModeKeys, params: Params, name: str = "dnn", product: Product | None = None
) -> jax.Array:
    """Applies `hidden_units`, each followed by `activation_fn`, `dropout` and `batch_norm`."""
    (hidden_units,) = require(params, "hidden_units")
    activate = activation(params.get("activation_fn", "relu"))
    dropout, training = check_dropout(params.get("dropout")), mode == ModeKeys.TRAIN
    for i, units in enumerate(check_units("hidden_units", hidden_units)):
        layer = f"{name}/hiddenlayer_{i}"
        x = activate(dense(x, units, layer, None if i else product))
        if dropout:
            x = nn.Dropout(dropout, deterministic=not training, name=f"{layer}/dropout")(x)
        if params.get("batch_norm"):
            x = nn.BatchNorm(
                use_running_average=not training,
                momentum=0.999,
                epsilon=0.001,
                use_fast_variance=False,
                name=f"{layer}/batchnorm_{i}",
            )(x)
    return x
