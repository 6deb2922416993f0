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


@pytest.mark.parametrize("name", ["plateau", "multi_steps", "partition", "rprop"])
def test_a_rate_that_lives_elsewhere_is_unknown(name):
    assert learning_rate(EVERY[name], 0) is None
