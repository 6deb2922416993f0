"""Builds our optimizer from a declaration in `conformance/`."""

from estimators import optimizers

_NAMES = {
    "Adagrad": "Adagrad",
    "Adam": "Adam",
    "Ftrl": "Ftrl",
    "GradientDescent": "SGD",
    "LazyAdam": "Adam",
    "Momentum": "SGD",
    "RMSProp": "RMSProp",
    "RMSprop": "RMSProp",
    "SGD": "SGD",
}
_ARGUMENTS = {"beta1": "beta_1", "beta2": "beta_2", "decay": "rho", "use_nesterov": "nesterov"}

SLOTS = {
    "accum": "accumulator",
    "accumulator": "sum_of_squares",
    "linear": "linear",
    "m": "mu",
    "mg": "mu",
    "momentum": "trace",
    "rms": "nu",
    "v": "nu",
}


def optimizer(declaration):
    name = declaration["type"].rpartition(".")[2].removesuffix("Optimizer")
    arguments = {
        _ARGUMENTS.get(key, key): value
        for key, value in declaration.items()
        if key != "type" and value is not None
    }
    if name == "ProximalAdagrad":
        return optimizers.proximal_adagrad(**arguments)
    v1 = ".keras." not in declaration["type"]
    return optimizers.tensorflow_optimizer(_NAMES[name], v1=v1, **arguments)


def slot_name(declaration, name):
    """Returns our name for one of TensorFlow's slots."""
    return name if name == "accumulator" and "Ftrl" in declaration["type"] else SLOTS[name]
