import optax
import pytest

from estimators import optimizers
from estimators.optimizers import rate
from tests.optimizers import catalog

EVERY = catalog.SPARSE | catalog.DENSE


def learning_rate(tx, step):
    return rate.learning_rate(tx, step, ["embeddings/city", "linear/city"])


@pytest.mark.parametrize("name", EVERY)
def test_the_rate_is_right_or_unknown(name):
    assert learning_rate(EVERY[name], 9) in (None, pytest.approx(catalog.RATE))


@pytest.mark.parametrize(
    "build",
    [
        optax.adam,
        optax.adagrad,
        optimizers.ftrl,
        optimizers.rowwise_adagrad,
        optax.inject_hyperparams(optax.adamw),
        lambda rate: optax.apply_if_finite(optax.adam(rate), 3),
        lambda rate: optax.adamw(rate, mask={"embeddings/city": True, "linear/city": False}),
        lambda rate: optax.chain(optax.scale_by_schedule(rate), optax.scale(2), optax.sgd(0.5)),
        lambda rate: optimizers.with_lr_multipliers(optax.sgd(rate), {"embeddings/city": 3.0}),
        lambda rate: optimizers.tensorflow_optimizer("SGD", rate, momentum=0.5, nesterov=True),
        lambda rate: optimizers.tensorflow_optimizer("RMSProp", rate, momentum=0.5),
        lambda rate: optimizers.tensorflow_optimizer("Adam", rate),
        lambda rate: optimizers.dynamic_loss_scale(optax.chain(optax.clip(1e-9), optax.sgd(rate))),
        lambda rate: optimizers.per_variable(optax.adam(rate), {"linear/*": optimizers.ftrl()}),
    ],
)
def test_a_schedule_is_read_at_the_step(build):
    tx = build(optax.linear_schedule(0.0, 1.0, 4))
    assert [learning_rate(tx, step) for step in (0, 1, 9)] == [0.0, 0.25, 1.0]


@pytest.mark.parametrize(
    "tx",
    [
        *(build(1.0) for build in (optax.sgd, optax.adagrad, optax.adadelta, optax.adamw)),
        optimizers.ftrl(1),
        optimizers.rowwise_adagrad(1.0),
        optimizers.tensorflow_optimizer("RMSProp", 1.0),
        optax.chain(optax.clip_by_global_norm(2.0), optimizers.add_l2(0.1), optax.adam(1.0)),
    ],
)
def test_a_constant_1_is_a_rate(tx):
    assert learning_rate(tx, 0) == 1.0


def test_a_rate_within_a_transformation_of_ones_own_is_found():
    own = optax.stateless_with_tree_map(lambda gradient, _: 0.05 * gradient)
    assert learning_rate(optax.chain(own, optax.scale(-1.0)), 0) == 0.05


def test_a_change_of_sign_after_an_unknown_transformation_is_no_rate():
    def update(updates, step_size, params=None):
        return optax.tree.scale(step_size, updates), step_size

    own = optax.GradientTransformation(lambda _: 0.05, update)
    assert learning_rate(optax.chain(own, optax.scale(-1.0)), 0) is None


@pytest.mark.parametrize("name", ["plateau", "multi_steps", "partition", "rprop"])
def test_a_rate_that_lives_elsewhere_is_unknown(name):
    assert learning_rate(EVERY[name], 0) is None
