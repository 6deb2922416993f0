"""Optimizers by how they must run. They fit any model that has `embeddings/...` tables."""

import jax
import optax
from optax import contrib

from estimators import optimizers

RATE = 0.05
WARM_UP = optax.linear_schedule(0.0, RATE, 3)


def _is_table(tree):
    return {name: name.startswith("embeddings/") for name in tree}


def _labels(tree):
    return {name: "tables" if table else "rest" for name, table in _is_table(tree).items()}


def _named(module, names, *arguments):
    return {name: getattr(module, name)(*arguments) for name in names.split()}


SPARSE = {
    **_named(optax, "adabelief adadelta adagrad adam adamax adamaxw adamw adan amsgrad", RATE),
    **_named(optax, "lion nadam nadamw novograd optimistic_adam_v2", RATE),
    **_named(optax, "optimistic_gradient_descent radam rmsprop sgd sign_sgd", RATE),
    **_named(optax, "yogi", RATE),
    **_named(contrib, "acprop ademamix adopt madgrad simplified_ademamix", RATE),
    **_named(contrib, "cocob"),
    **_named(optimizers, "ftrl proximal_adagrad rowwise_adagrad", RATE),
    **{
        name: optimizers.tensorflow_optimizer(name, RATE)
        for name in ("Adagrad", "Adam", "Ftrl", "RMSProp", "SGD")
    },
    "polyak_sgd": optax.polyak_sgd(),
    "nesterov": optax.sgd(RATE, momentum=0.9, nesterov=True),
    "centered_rmsprop": optax.rmsprop(RATE, centered=True, momentum=0.5),
    "adam_warm_up": optax.adam(WARM_UP),
    "ftrl_warm_up": optimizers.ftrl(WARM_UP, l1_regularization_strength=0.1),
    "clip_then_adam": optax.chain(optax.clip_by_global_norm(0.5), optax.adam(RATE)),
    "clip_values_then_norm": optax.chain(
        optax.zero_nans(), optax.clip(0.5), optax.clip_by_global_norm(0.5), optax.sgd(RATE)
    ),
    "l2_then_adagrad": optax.chain(optimizers.add_l2(0.1), optax.adagrad(RATE)),
    "masked_decay": optax.adamw(RATE, weight_decay=0.1, mask=_is_table),
    "partition": optax.partition(
        {"tables": optax.adagrad(RATE), "rest": optax.lamb(RATE)}, _labels
    ),
    "per_variable": optimizers.per_variable(
        optax.adam(RATE), {"embeddings/*": optimizers.rowwise_adagrad(0.5)}
    ),
    "named_chain": optax.named_chain(("clip", optax.clip(1.0)), ("adam", optax.adam(RATE))),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(WARM_UP),
    "inject_ftrl": optax.inject_hyperparams(optimizers.ftrl)(RATE),
    "apply_if_finite": optax.apply_if_finite(optax.adam(RATE), 3),
    "loss_scale": optimizers.dynamic_loss_scale(optax.adam(RATE), initial_scale=4),
    "plateau": optax.chain(optax.adam(RATE), contrib.reduce_on_plateau(patience=1)),
}

DENSE = {
    **_named(optax, "adafactor fromage lamb lars rprop signum sm3", RATE),
    **_named(contrib, "muon galore schedule_free_adamw schedule_free_sgd", RATE),
    **_named(contrib, "dadapt_adamw dog dowg momo momo_adam prodigy"),
    "lamb_warm_up": optax.lamb(WARM_UP),
    "noisy_sgd": optax.noisy_sgd(RATE, key=jax.random.key(0)),
    "lbfgs": optax.lbfgs(RATE, linesearch=None),
    "mechanize": contrib.mechanize(optax.adam(RATE)),
    "sam": contrib.sam(optax.sgd(RATE), optax.chain(contrib.normalize(), optax.sgd(RATE))),
    "multi_steps": optax.MultiSteps(optax.adam(RATE), 2),
    "apply_every": optax.chain(optax.sgd(RATE), optax.apply_every(2)),
    "ema": optax.chain(optax.sgd(RATE), optax.ema(0.9)),
    "adam_then_clip": optax.chain(optax.adam(RATE), optax.clip_by_global_norm(0.05)),
    "block_rms": optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(RATE)),
    "adaptive_clip": optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(RATE)),
    "flatten": optax.flatten(optax.adam(RATE)),
}

REFUSED = {
    "line_search": optax.lbfgs(),
    "backtracking": optax.chain(optax.sgd(RATE), optax.scale_by_backtracking_linesearch(5)),
    "sophia": contrib.sophia(RATE),
    "lookahead": optax.lookahead(optax.sgd(RATE), 2, 0.5),
    "dpsgd": contrib.dpsgd(RATE, 1.0, 1.0, 0),
}
