"""Writes `rax.json`: a batch, and the losses, gradients and metrics that Rax 0.4.0 gives for it.

Run it as a script, in an environment of its own. Rax installs a package named `examples`, which
would hide ours.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import rax

RANDOM = np.random.default_rng(0)
SIZES = [1, 2, 5, 70, 6, 33, 4]
GROUPS = RANDOM.permutation(np.arange(len(SIZES)).repeat(SIZES))
# Group 4 has nothing relevant.
LABELS = np.where(GROUPS == 4, 0, RANDOM.choice([0, 0, 0, 1, 2, 4], len(GROUPS)))
SCORES = RANDOM.normal(size=len(GROUPS)).round(4)
WEIGHTS = RANDOM.exponential(size=len(GROUPS)).round(2)
MEMBERS = np.arange(len(SIZES))[:, None] == GROUPS


def as_lists(values):
    """Rax takes a row for each group, and `MEMBERS` masks the others' examples."""
    return jnp.broadcast_to(jnp.asarray(values, float), MEMBERS.shape)


def changes_in_ndcg(*arguments, **options):
    """Rax would also multiply by the weights, and by the length of a row."""
    options["weights"] = None
    return rax.dcg_lambdaweight(*arguments, normalize=True, **options) / len(GROUPS)


def loss_and_gradient(loss, scores):
    def mean_over_groups(scores):
        options = {"where": MEMBERS, "weights": as_lists(WEIGHTS), "reduce_fn": jnp.sum}
        return loss(as_lists(scores), as_lists(LABELS), **options) / len(SIZES)

    value, gradient = jax.jit(jax.value_and_grad(mean_over_groups))(scores)
    return [float(value), [float(f"{own:.7g}") for own in gradient.tolist()]]


def metric(function, **options):
    return float(function(as_lists(SCORES), as_lists(LABELS), where=MEMBERS, **options))


LOSSES = {
    "softmax": rax.softmax_loss,
    "pairwise_logistic": rax.pairwise_logistic_loss,
    "lambdarank": functools.partial(rax.pairwise_logistic_loss, lambdaweight_fn=changes_in_ndcg),
}
RECORD = {
    "groups": GROUPS.tolist(),
    "labels": LABELS.tolist(),
    "scores": SCORES.tolist(),
    "weights": WEIGHTS.tolist(),
    **{name: loss_and_gradient(loss, SCORES) for name, loss in LOSSES.items()},
    **{f"{name}, tied": loss_and_gradient(own, SCORES.round() + 0) for name, own in LOSSES.items()},
    "ndcg": metric(rax.ndcg_metric),
    "ndcg@3": metric(rax.ndcg_metric, topn=3),
    "mrr": metric(rax.mrr_metric),
    "map": metric(rax.ap_metric),
    "precision@3": metric(rax.precision_metric, topn=3),
    "recall@3": metric(rax.recall_metric, topn=3),
}
LINES = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in RECORD.items()]
Path(__file__).with_name("rax.json").write_text("{\n" + ",\n".join(LINES) + "\n}\n")
