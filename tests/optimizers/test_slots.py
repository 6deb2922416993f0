import jax
import jax.numpy as jnp
import optax
import pytest

from estimators import optimizers
from estimators.optimizers.assemble import assemble
from estimators.optimizers.trees import counts, name_leaves
from tests.optimizers import catalog
from tests.optimizers.harness import slots

TABLE = "embeddings/a"
SHAPES = {
    "dnn/kernel": jax.ShapeDtypeStruct((4, 3), jnp.float32),
    TABLE: jax.ShapeDtypeStruct((9, 4), jnp.float32),
}
HAND_WRITTEN = optax.GradientTransformation(
    lambda params: {"steps": jnp.zeros(()), "velocity": params}, optax.identity().update
)
EVERY = catalog.SPARSE | catalog.DENSE | {"hand_written": HAND_WRITTEN}
KINDS = "adafactor adam_warm_up ftrl galore hand_written inject_hyperparams lbfgs loss_scale"
KINDS += " mechanize multi_steps muon noisy_sgd partition per_variable sam schedule_free_adamw sm3"


def names(tx):
    return name_leaves(jax.eval_shape(tx.init, SHAPES), SHAPES)


@pytest.mark.parametrize("name", KINDS.split())
def test_names_are_unique_and_survive_wrapping(name):
    tx = EVERY[name]
    bare = slots(jax.eval_shape(tx.init, SHAPES), SHAPES)
    assert len(bare) == len(names(tx))

    wrapped = optax.named_chain(("dnn/kernel", optax.clip(1.0)), ("rest", tx))
    wrapped = optax.partition({TABLE: wrapped}, dict.fromkeys(SHAPES, TABLE))
    wrapped = assemble(tx if name == "loss_scale" else wrapped, clip_norm=1.0, loss_scaling=True)
    assert bare.items() <= slots(jax.eval_shape(wrapped.init, SHAPES), SHAPES).items()


def test_each_name_goes_with_its_own_leaf():
    adam = optax.ScaleByAdamState(
        count=1, mu={"b": 2, "a": 3}, nu={"b": 4, "a": optax.MaskedNode()}
    )
    assert slots((adam, optax.ScaleByScheduleState(5)), ["a", "b"]) == {
        (None, "ScaleByAdam/count"): 1,
        ("b", "mu"): 2,
        ("a", "mu"): 3,
        ("b", "nu"): 4,
        (None, "ScaleBySchedule/count"): 5,
    }


def test_a_repeated_slot_is_numbered():
    tx = optax.chain(optax.trace(0.5), optax.sgd(0.1, momentum=0.9))
    assert [slot.name for slot in names(tx) if slot.variable == TABLE] == ["trace", "trace_1"]


def test_two_adams_keep_their_own_counts():
    found = names(optimizers.per_variable(optax.adam(0.1), {TABLE: optax.adam(0.2)}))
    assert [slot.name for slot in counts(found)] == [
        "ScaleByAdam/count",
        f"ScaleByAdam/count@{TABLE}",
    ]
    assert set(names(optax.adam(0.1))) < set(found)


def test_counts_leave_out_what_does_not_count_steps():
    tx = optax.chain(
        optax.inject_hyperparams(optax.adam)(catalog.WARM_UP),
        optax.apply_every(2),
        optax.contrib.reduce_on_plateau(),
    )
    assert {slot.name for slot in counts(names(assemble(tx, loss_scaling=True)))} == {
        "InjectStatefulHyperparams/count",
        "LrMultipliers/count",
        "ScaleByAdam/count",
        "WrappedSchedule/count",
    }
