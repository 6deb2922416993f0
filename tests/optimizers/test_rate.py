import optax
import pytest

from estimators import optimizers
from estimators.optimizers.rate import learning_rate
from tests.optimizers import catalog

EVERY = catalog.SPARSE | catalog.DENSE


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


def test_a_change_of_sign_after_an_unknown_transformation_is_no_rate():
    def update(updates, state, params=None):
        return 0.05 * updates, state

    own = optax.GradientTransformation(optax.init_empty_state, update)
    assert learning_rate(optax.chain(own, optax.scale(-1.0)), 0) is None


@pytest.mark.parametrize("name", ["plateau", "multi_steps", "partition", "rprop"])
def test_a_rate_that_lives_elsewhere_is_unknown(name):
    assert learning_rate(EVERY[name], 0) is None
