import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimators import optimizers
from estimators.errors import ConfigError
from estimators.optimizers import with_lr_multipliers
from estimators.optimizers.assemble import assemble
from tests.optimizers.harness import assert_close, bits, random_like, slots, train

START = random_like({"kernel": np.zeros((6, 2)), "table": np.zeros((6, 2))}, 0)
GRADIENTS = [random_like(START, seed) for seed in range(1, 5)]
WRAPPERS = {
    "bare": lambda tx: tx,
    "chain": lambda tx: optax.chain(optax.clip(1.0), tx),
    "masked": lambda tx: optax.masked(tx, {"kernel": True, "table": True}),
    "per_variable": lambda tx: optimizers.per_variable(optax.sgd(0.1), {"table": tx}),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "multi_steps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "loss_scale": lambda tx: optimizers.dynamic_loss_scale(tx, 1),
    "multipliers": lambda tx: with_lr_multipliers(tx, {"table": 0.5}),
}


def ftrl(rate):
    return optimizers.ftrl(rate, l1_regularization_strength=0.6, beta=0.2)


def proximal_adagrad(rate):
    return optimizers.proximal_adagrad(rate, l1_regularization_strength=1.5)


def run(tx):
    with jax.disable_jit():  # Spares a compilation for each `cond`.
        return train(tx, START, GRADIENTS)[0]


def first_update(tx, **extra):
    return tx.update(GRADIENTS[0], tx.init(START), START, **extra)[0]


@pytest.mark.parametrize("multiplier", [0.5, 4])
@pytest.mark.parametrize("build", [optax.sgd, optax.adagrad, optax.adam])
def test_a_multiplier_scales_that_step_exactly_and_no_other(build, multiplier):
    plain = first_update(build(0.1))
    scaled = first_update(with_lr_multipliers(build(0.1), {"table": multiplier}))
    assert bits(scaled) == bits(plain | {"table": plain["table"] * multiplier})


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("build", [ftrl, proximal_adagrad])
def test_proximal_optimizers_take_the_multiplier_as_their_rate(build, wrapper):
    wrap = WRAPPERS[wrapper]
    actual = run(with_lr_multipliers(wrap(build(0.25)), {"table": 4}))
    faster = run(wrap(build(1.0)))

    assert_close(actual["table"], faster["table"])
    assert np.any(faster["table"] == 0)
    np.testing.assert_array_equal(actual["table"] == 0, faster["table"] == 0)
    assert_close(actual["kernel"], run(wrap(build(0.25)))["kernel"])


def test_a_multiplier_that_cannot_reach_ftrl_is_an_error():
    deaf = optax.GradientTransformation(*ftrl(0.1))
    with pytest.raises(ConfigError, match="drops extra arguments"):
        first_update(with_lr_multipliers(deaf, {"table": 4}))


@pytest.mark.parametrize("build", [optax.adam, ftrl])
def test_a_schedule_as_multiplier_is_a_schedule_of_the_rate(build):
    ramp = optax.linear_schedule(0.0, 2.0, 3)
    actual, _ = train(with_lr_multipliers(build(0.1), {"table": ramp}), START, GRADIENTS)
    expected, _ = train(build(lambda step: 0.1 * ramp(step)), START, GRADIENTS)
    assert_close(actual["table"], expected["table"])


@pytest.mark.parametrize("build", [optax.adam, ftrl])
def test_rate_scale_multiplies_every_rate(build):
    tx = assemble(build(0.4), lr_multipliers={"table": 4})
    tx = optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))
    actual, _ = train(tx, START, GRADIENTS, rate_scale=0.25, value=1.0)
    assert_close(actual["table"], train(build(0.4), START, GRADIENTS)[0]["table"])
    assert_close(actual["kernel"], train(build(0.1), START, GRADIENTS)[0]["kernel"])


def test_zero_freezes_a_table_and_hides_it_from_clipping():
    inner = optax.chain(optimizers.clip_gradients(1.0), optax.adamw(0.1, eps=1, weight_decay=0.5))
    start = START | {"table": START["table"].at[0, 0].set(-0.0)}
    wild = [gradient | {"table": gradient["table"] * np.inf} for gradient in GRADIENTS]

    variables, state = train(with_lr_multipliers(inner, {"table": 0}), start, wild)

    assert bits(variables["table"]) == bits(start["table"])
    assert {slot.variable for slot in slots(state, start)} == {None, "kernel"}
    alone, _ = train(inner, start["kernel"], [gradient["kernel"] for gradient in GRADIENTS])
    assert_close(variables["kernel"], alone)


def test_a_frozen_table_may_be_absent_from_the_assembled_chain():
    tx = assemble(optax.sgd(1.0), lr_multipliers={"gone": 0}, gradient_multipliers={"gone": 2})
    assert_close(first_update(tx), optax.tree.scale(-1, GRADIENTS[0]))


def test_schedule_free_allows_only_zero_and_one():
    free = optax.contrib.schedule_free_sgd(0.1)
    with pytest.raises(ConfigError, match="only the multipliers 0 and 1"):
        with_lr_multipliers(free, {"table": 0.5}).init(START)
    allowed = with_lr_multipliers(free, {"table": 0, "kernel": 1})
    assert_close(first_update(allowed, rate_scale=0.5)["kernel"], first_update(free)["kernel"])

    beside = optimizers.per_variable(free, {"table": optax.sgd(1.0)})
    scaled = first_update(with_lr_multipliers(beside, {"table": 0.5}))
    assert_close(scaled["table"], -0.5 * GRADIENTS[0]["table"])


def test_names_reach_into_nested_trees():
    ones = {"params": {"a": 1.0, "b": 1.0}}
    tx = with_lr_multipliers(optax.sgd(1.0), {"params/b": 4})
    assert tx.update(ones, tx.init(ones))[0] == {"params": {"a": -1.0, "b": -4.0}}


def test_the_chain_unscales_multiplies_clips_steps_and_multiplies():
    tx = assemble(
        optax.sgd(0.1),
        lr_multipliers={"table": 0.5},
        gradient_multipliers={"table": 4},
        clip_norm=2.5,
        loss_scaling=True,
    )
    gradients = {"kernel": jnp.float32(3 * 32768), "table": jnp.float32(32768)}
    updates, _ = tx.update(gradients, tx.init(gradients))
    assert_close(updates, {"kernel": -0.1 * 1.5, "table": -0.1 * 2 * 0.5})


def test_clipping_leaves_zero_gradients_zero():
    tx = optimizers.clip_gradients(1.0)
    assert_close(tx.update(jnp.zeros(3), tx.init(None))[0], np.zeros(3), atol=0)


def test_the_most_specific_pattern_chooses_the_optimizer():
    rates = {"e/*": 2.0, "e/a*": 3.0, "e/a": 4.0}
    tx = optimizers.per_variable(optax.sgd(1.0), {k: optax.sgd(v) for k, v in rates.items()})
    ones = dict.fromkeys(["d", "e/b", "e/ab", "e/a"], 1.0)
    assert tx.update(ones, tx.init(ones))[0] == {"d": -1, "e/b": -2, "e/ab": -3, "e/a": -4}


def test_l2_reaches_only_the_rows_in_use_of_matching_variables():
    gradients = {name: value.at[2:].set(0).at[0, 0].set(0) for name, value in GRADIENTS[0].items()}
    penalty = jax.grad(lambda variables: 0.3 * jnp.sum(variables["table"][:2] ** 2))(START)
    tx = optimizers.add_l2(0.3, "tab*")
    assert_close(tx.update(gradients, tx.init(START), START)[0], optax.tree.add(gradients, penalty))


@pytest.mark.parametrize(
    "tx",
    [
        with_lr_multipliers(optax.sgd(0.1), {"tabel": 2}),
        with_lr_multipliers(optax.sgd(0.1), {"tabel": 0}),
        optimizers.scale_gradients({"tabel": 2}),
        optimizers.per_variable(optax.sgd(0.1), {"linear/*": optax.sgd(0.1)}),
        optimizers.add_l2(0.1),
    ],
)
def test_an_unknown_name_is_an_error_that_lists_the_variables(tx):
    with pytest.raises(ConfigError, match="The variables are 'kernel', 'table'"):
        tx.init(START)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr_multipliers": {"table": -1}}, "multiplier of 'table' must be"),
        ({"lr_multipliers": {"table": "2"}}, "but got '2'"),
        ({"gradient_multipliers": {"table": np.nan}}, "finite"),
        ({"clip_norm": 0}, "above 0"),
        ({"optimizer": optax.adam}, "Call it with a learning rate"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, message):
    with pytest.raises(ConfigError, match=message):
        assemble(**{"optimizer": optax.sgd(0.1)} | arguments)
