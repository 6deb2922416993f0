"""Each architecture against its paper's formula, in NumPy, one example at a time."""

import itertools

import jax
import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc

RANDOM = np.random.default_rng(0)
SIZE = 6
DATA = {key: RANDOM.integers(5, size=SIZE) for key in "abc"} | {"x": RANDOM.normal(size=(SIZE, 2))}
EMBEDDINGS = [fc.embedding_column(fc.categorical_column_with_identity(key, 5), 3) for key in "cab"]
COLUMNS = [fc.numeric_column("x", shape=2), *EMBEDDINGS]


class Weights(dict):
    """Random values for all of a model's variables, so that no term is hidden by a zero."""

    def __init__(self, build, features, labels):
        recipe = build()._manager.definition
        program = es.compile_model(
            recipe.model_fn, feature_columns=recipe.columns, params=recipe.params
        )
        state = program.init(jax.random.key(0), program.encode(features, labels))
        random = np.random.default_rng(1)
        for name, like in state.variables.items():
            self[name] = random.normal(scale=0.7, size=like.shape).astype(np.float32)
        model = build(warm_start_from=dict(self))
        self.predicted = next(model.predict(features, yield_single_examples=False))

    def affine(self, name, x):
        return x @ self[f"{name}/kernel"] + self[f"{name}/bias"]

    def network(self, name, x, depth):
        for i in range(depth):
            x = np.maximum(self.affine(f"{name}/hiddenlayer_{i}", x), 0)
        return x

    def fields(self, row):
        return [self[f"embeddings/{key}_embedding"][DATA[key][row]] for key in "abc"]

    def check(self, formula, key="predictions"):
        expected = [formula(row) for row in range(SIZE)]
        assert np.ptp(expected, axis=0).min() > 0.01
        np.testing.assert_allclose(self.predicted[key], expected, rtol=1e-4, atol=1e-4)


def weights(kind, units=1, **arguments):
    head = es.RegressionHead(units)
    return Weights(
        lambda **options: kind(head, [8, 6], COLUMNS, **arguments, **options),
        DATA,
        np.zeros((SIZE, units)),
    )


@pytest.mark.parametrize("units", [1, 3])
def test_deepfm_sums_first_order_pairwise_and_deep_terms(units):
    w = weights(es.DeepFMEstimator, units)

    def formula(row):
        fields, x = w.fields(row), DATA["x"][row]
        first = w["linear/bias"] + x @ w["linear/x"]
        first = first + sum(w[f"linear/{key}"][DATA[key][row]] for key in "abc")
        pairs = itertools.combinations(fields, 2)
        second = sum(u @ v if units == 1 else (u * v) @ w["fm/kernel"] for u, v in pairs)
        deep = w.affine("dnn/logits", w.network("dnn", np.concatenate([*fields, x]), 2))
        return first + second + deep

    w.check(formula)


@pytest.mark.parametrize(("rank", "stacked"), [(None, False), (2, True)])
def test_dcn_crosses_each_layer_with_the_input(rank, stacked):
    w = weights(es.DCNEstimator, cross_layers=2, rank=rank, stacked=stacked)

    def formula(row):
        x = x0 = np.concatenate([*w.fields(row), DATA["x"][row]])
        for i in range(2):
            matrix = w[f"cross_{i}/kernel"]
            matrix = w[f"cross_{i}/projection/kernel"] @ matrix if rank else matrix
            assert np.linalg.matrix_rank(matrix) == (rank or len(x0))
            x = x0 * (x @ matrix + w[f"cross_{i}/bias"]) + x
        last = w.network("dnn", x, 2) if stacked else np.append(x, w.network("dnn", x0, 2))
        return w.affine("logits", last)

    w.check(formula)


def test_dlrm_takes_each_dot_product_once_beside_the_dense_summary():
    w = weights(es.DLRMEstimator, bottom_units=[7])

    def formula(row):
        vectors = [w.network("bottom", DATA["x"][row], 2), *w.fields(row)]
        dots = [vectors[i] @ vectors[j] for i in range(4) for j in range(i)]
        return w.affine("logits", w.network("top", np.append(vectors[0], dots), 2))

    w.check(formula)


def test_mmoe_gives_each_task_its_own_gate_and_tower():
    head = es.MultiHead([es.RegressionHead(2, name="z"), es.MultiClassHead(3, name="k")])
    w = Weights(
        lambda **options: es.MMoEEstimator(
            head, [6], COLUMNS, num_experts=3, expert_units=[5, 4], **options
        ),
        DATA,
        {"z": np.zeros((SIZE, 2)), "k": np.zeros(SIZE, int)},
    )

    def formula(task, row):
        x = np.concatenate([*w.fields(row), DATA["x"][row]])
        gate = np.exp(x @ w[f"tasks/{task}/gate/kernel"])
        mixed = sum(gate[i] / gate.sum() * w.network(f"expert_{i}", x, 2) for i in range(3))
        return w.affine(f"tasks/{task}/logits", w.network(f"tasks/{task}", mixed, 1))

    w.check(lambda row: formula("z", row), ("z", "predictions"))
    w.check(lambda row: formula("k", row), ("k", "logits"))


def test_din_sums_the_history_by_unnormalized_attention_and_pairs_columns_as_listed():
    def pair(candidate, history, dimension):
        ids = fc.categorical_column_with_identity(candidate, 5)
        steps = fc.sequence_categorical_column_with_identity(history, 5)
        return fc.shared_embeddings(
            [ids, steps], dimension, shared_embedding_collection_name=history
        )

    # By name, the histories sort the other way round than their candidates.
    (a, q), (b, p) = pair("a", "q", 3), pair("b", "p", 2)
    data = DATA | {
        key: [RANDOM.integers(5, size=n).tolist() for n in (3, 0, 1, 5, 2, 3)] for key in "pq"
    }
    w = Weights(
        lambda **options: es.DINEstimator(
            es.RegressionHead(),
            [8],
            COLUMNS[:2],
            candidate_columns=[a, b],
            history_columns=[q, p],
            attention_units=[4],
            **options,
        ),
        data,
        np.zeros(SIZE),
    )

    def item(i, j):
        return np.append(w["embeddings/q"][i], w["embeddings/p"][j])

    def formula(row):
        candidate, interest = item(data["a"][row], data["b"][row]), np.zeros(5)
        for step in map(item, data["q"][row], data["p"][row]):
            hidden = w.network("attention", np.concatenate([step, candidate, step * candidate]), 1)
            interest += w.affine("attention/weight", hidden) * step
        rest = [w["embeddings/c_embedding"][data["c"][row]], data["x"][row]]
        x = np.concatenate([interest, candidate, *rest])
        return w.affine("dnn/logits", w.network("dnn", x, 1))

    w.check(formula)
