"""Sparse cross-entropy where the batch size and the number of classes differ."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from estimators.errors import DataError
from estimators.heads import sparse_softmax_cross_entropy_with_logits as cross_entropy
from examples import cross_entropy as example
from tests import recorded

CASE = recorded.load("heads.json")["float64"]
LOSS_AND_GRADIENT = jax.jit(jax.value_and_grad(example.loss_fn))


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def check_step(expected, weights, labels, loss, stepped, atol):
    costs = jax.jit(cross_entropy)(labels=labels, logits=jnp.array(CASE["x"]) @ weights)
    _, gradient = LOSS_AND_GRADIENT(weights, labels)
    for name, value in {"costs": costs, "loss": loss, "gradient": gradient, "W": stepped}.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=atol, strict=True)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("labels", [[0, 1], [[0], [1]], [0.0, 1.0]])
def test_three_adam_steps_equal_tensorflows(labels):
    weights, labels = jnp.array(CASE["W"]), jnp.array(labels)
    slots = example.OPTIMIZER.init(weights)
    for expected in CASE["steps"]:
        stepped, slots, loss = example.step(weights, slots, labels)
        check_step(expected, weights, labels, loss, stepped, atol=1e-5)
        weights = stepped


@pytest.mark.usefixtures("float64")
def test_with_tensorflows_epsilon_the_steps_agree_to_ten_digits():
    weights, labels = jnp.array(CASE["W"]), jnp.array(CASE["labels"])
    slots = example.OPTIMIZER.init(weights)
    for step, expected in enumerate(CASE["steps_float64_hyperparameters"], 1):
        # TensorFlow adds epsilon before the bias correction, and optax after it.
        adam = optax.adam(0.1, eps=1e-8 / np.sqrt(1 - 0.999**step))
        loss, gradient = LOSS_AND_GRADIENT(weights, labels)
        updates, slots = adam.update(gradient, slots)
        check_step(expected, weights, labels, loss, weights + updates, atol=1e-10)
        weights += updates


@pytest.mark.usefixtures("float64")
def test_gradient_equals_finite_differences():
    weights, labels, loss = np.array(CASE["W"]), np.array([0, 1]), jax.jit(example.loss_fn)

    nudges = 1e-6 * np.eye(9).reshape(9, 3, 3)
    slopes = [(loss(weights + d, labels) - loss(weights - d, labels)) / 2e-6 for d in nudges]

    np.testing.assert_allclose(jax.grad(loss)(weights, labels).ravel(), slopes, atol=1e-8)


def test_the_example_prints_a_falling_loss(capsys):
    example.main()

    first, second, third = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines())
    assert first > second > third


@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan, 2**32])
def test_a_label_that_is_no_class_is_an_error_with_its_row(label):
    with pytest.raises(DataError, match="row 1: the label is"):
        cross_entropy(labels=np.array([0, label]), logits=np.zeros((2, 3)))


def test_one_based_labels_get_a_hint():
    with pytest.raises(DataError, match=r"row 6.*1-based.*start at 0.*label_vocabulary"):
        cross_entropy(labels=jnp.arange(1, 8), logits=np.zeros((7, 7)))


@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan])
def test_a_traced_label_that_is_no_class_makes_loss_and_gradient_nan(label):
    loss, gradient = LOSS_AND_GRADIENT(np.ones((3, 3), np.float32), np.array([0, label]))

    assert np.isnan(loss)
    assert np.isnan(gradient).all()


def test_one_hot_labels_are_refused():
    with pytest.raises(DataError, match="argmax"):
        cross_entropy(labels=np.eye(3), logits=np.zeros((3, 3)))


def test_leading_axes_and_masked_classes():
    logits = np.broadcast_to(np.array([0, 0, -np.inf], np.float32), (2, 4, 3))

    losses = cross_entropy(labels=np.ones((2, 4), int), logits=logits)

    np.testing.assert_allclose(losses, np.full((2, 4), np.log(2), np.float32), 1e-6, strict=True)
