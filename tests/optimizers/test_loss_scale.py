import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimators.errors import ConfigError
from estimators.optimizers import dynamic_loss_scale
from estimators.optimizers.assemble import assemble
from estimators.optimizers.gradients import current_scale, last_step_finite
from tests import recorded
from tests.optimizers import from_recorded
from tests.optimizers.harness import assert_close, bits, dense_step, train


@recorded.cases("optimizers.json", "loss_scale")
def test_scale_and_variable_follow_tensorflow(case):
    inner, settings = from_recorded.optimizer(case["optimizer"]), case["kwargs"]
    tx = dynamic_loss_scale(inner, settings["initial_scale"], settings["dynamic_growth_steps"])
    variable = start = jnp.array(case["initial"])
    state, applied = tx.init(variable), []
    for step in case["steps"]:
        gradient = np.array(step["scaled_gradient"], np.float32)
        applied += [gradient / current_scale(state)] if np.isfinite(gradient).all() else []
        variable, state = dense_step(tx, variable, state, gradient)

        assert current_scale(state) == step["loss_scale"]
        assert state.finite_steps == step["dynamic_counter"]
        assert last_step_finite(state) == np.isfinite(gradient).all()
        assert_close(variable, train(inner, start, applied)[0])
        if case["name"] != "adam_with_skipped_steps":  # TensorFlow counts the steps that it skips.
            assert_close(variable, np.array(step["variable"]), atol=1e-5)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_step_changes_nothing_and_spares_accumulated_gradients(bad):
    inner = optax.MultiSteps(optax.adamw(optax.linear_schedule(0.1, 0.0, 9)), 2)
    tx = assemble(dynamic_loss_scale(inner, 4), clip_norm=1.0)
    start, good = {"w": jnp.array([-0.0, 1.0])}, {"w": jnp.array([0.1, 0.2])}
    step = jax.jit(lambda *arguments: dense_step(tx, *arguments))
    before = step(start, tx.init(start), optax.tree.scale(4, good))

    after = step(*before, {"w": jnp.array([1.0, bad])})
    assert bits((after[0], after[1].inner_state)) == bits((before[0], before[1].inner_state))

    final, _ = step(*after, optax.tree.scale(2, good))
    assert_close(final, train(inner, start, [good, good])[0])


def test_clipping_sees_true_gradients_when_the_user_brings_the_scaling():
    tx = assemble(dynamic_loss_scale(optax.sgd(1.0), 8), clip_norm=2.0, loss_scaling=True)
    state = tx.init({"w": 0.0})
    assert current_scale(state) == 8
    assert tx.update({"w": jnp.float32(8)}, state)[0]["w"] == -1


def test_scaling_inside_another_transformation_is_refused():
    tx = assemble(optax.MultiSteps(dynamic_loss_scale(optax.sgd(0.1)), 2))
    with pytest.raises(ConfigError, match="outermost"):
        tx.init({"w": jnp.zeros(2)})


def test_the_scale_never_overflows():
    _, state = train(dynamic_loss_scale(optax.sgd(0.1), 2.0**127, 1), jnp.ones(()), [jnp.ones(())])
    assert current_scale(state) == 2.0**127


def test_other_optimizers_have_no_scale():
    state = assemble(optax.adam(0.1)).init({"w": 0.0})
    assert (current_scale(state), last_step_finite(state)) == (None, None)
