"""The architectures as a user meets them: from a config, trained, and loaded again."""

import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import estimators as es
from estimators import feature_column as fc

CONFIG = """
data: {{train: train.csv, eval: test.csv, label: {label}, batch_size: 250, epochs: 25,
       separators: {{seen: "|"}}}}
columns:
  a:
    type: embedding
    categorical_column: {{type: identity, key: a, num_buckets: 8}}
    dimension: 8
  b:
    type: embedding
    categorical_column: {{type: identity, key: b, num_buckets: 8}}
    dimension: 8
  seen:
    type: embedding
    categorical_column:
      {{type: sequence_categorical_column_with_identity, key: seen, num_buckets: 8}}
    dimension: 8
model: {{optimizer: {{type: adam, learning_rate: 0.03}}, {model}}}
"""
ONE = "head: {type: BinaryClassHead}"
TWO = (
    "head: {type: MultiHead, heads: "
    "[{type: BinaryClassHead, name: parity}, {type: BinaryClassHead, name: halves}]}"
)
# With no hidden layer, the interactions alone must do the work.
CASES = {
    "DeepFMEstimator": (["parity"], f"{ONE}, feature_columns: [a, b], hidden_units: []"),
    "DCNEstimator": (["parity"], f"{ONE}, feature_columns: [a, b], hidden_units: [], rank: 4"),
    "DLRMEstimator": (["parity"], f"{ONE}, feature_columns: [a, b], hidden_units: []"),
    "MMoEEstimator": (
        ["parity", "halves"],
        f"{TWO}, feature_columns: [a, b], hidden_units: [], num_experts: 2, expert_units: [16]",
    ),
    "DINEstimator": (
        ["repeat"],
        f"{ONE}, candidate_columns: [a], history_columns: [seen], hidden_units: []",
    ),
}


def examples(seed, size):
    random = np.random.default_rng(seed)
    a, b = random.integers(8, size=(2, size))
    seen = [random.choice(8, 4, replace=False) for _ in range(size)]
    repeat = [int(item in history) for item, history in zip(a, seen, strict=True)]
    return {
        "a": a,
        "b": b,
        "seen": ["|".join(map(str, history)) for history in seen],
        "parity": (a + b) % 2,
        "halves": a // 4 ^ b // 4,
        "repeat": repeat,
    }


TRAIN, TEST = examples(0, 2000), examples(1, 1000)


def linear_auc(label):
    def one_hot(data):
        seen = [[str(i) in history for i in range(8)] for history in data["seen"]]
        return np.hstack([np.eye(8)[data["a"]], np.eye(8)[data["b"]], seen])

    model = LogisticRegression().fit(one_hot(TRAIN), TRAIN[label])
    return roc_auc_score(TEST[label], model.decision_function(one_hot(TEST)))


@pytest.mark.parametrize("kind", CASES)
def test_from_a_config_it_learns_what_a_linear_model_cannot_and_loads_again(kind, tmp_path):
    labels, arguments = CASES[kind]
    for name, data in {"train": TRAIN, "test": TEST}.items():
        lines = [data, *zip(*data.values(), strict=True)]
        (tmp_path / f"{name}.csv").write_text("\n".join(",".join(map(str, r)) for r in lines))
    text = CONFIG.format(
        label=labels if labels[1:] else labels[0], model=f"type: {kind}, {arguments}"
    )
    (tmp_path / "model.yaml").write_text(f"model_dir: {tmp_path / 'model'}{text}")

    experiment = es.from_config(tmp_path / "model.yaml")
    metrics = experiment.estimator.train(experiment.train_data).evaluate(experiment.eval_data)

    for label in labels:
        assert linear_auc(label) < 0.6
        assert metrics[f"auc/{label}" if labels[1:] else "auc"] > 0.99
    assert es.load(tmp_path / "model").evaluate(experiment.eval_data) == metrics


def embedding(key, dimension=2):
    return fc.embedding_column(fc.categorical_column_with_identity(key, 8), dimension)


A, B, X = embedding("a"), embedding("b"), fc.numeric_column("x")
SEEN = fc.embedding_column(fc.sequence_categorical_column_with_identity("seen", 8), 2)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("DeepFM", {"feature_columns": [A, embedding("b", 3)]}, "'b_embedding' has 3"),
        ("DeepFM", {"feature_columns": [X]}, "it has none"),
        ("DLRM", {"feature_columns": [A]}, "two columns"),
        ("DLRM", {"feature_columns": [A, X], "bottom_units": 4}, "`bottom_units` must be a list"),
        ("DCN", {"feature_columns": [A], "cross_layers": 0}, "`cross_layers`"),
        ("DCN", {"feature_columns": [A], "rank": 0}, "`rank`"),
        ("MMoE", {"feature_columns": [A], "num_experts": 0}, "`num_experts`"),
        ("DIN", {"candidate_columns": [A, B], "history_columns": [SEEN]}, "have 2 and 1"),
        ("DIN", {"candidate_columns": [A], "history_columns": [B]}, "only the history"),
        ("DIN", {"candidate_columns": [embedding("a", 3)], "history_columns": [SEEN]}, "one `dim"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(kind, arguments, message):
    with pytest.raises(es.ConfigError, match=message):
        getattr(es, f"{kind}Estimator")(es.BinaryClassHead(), [4], **arguments)


def test_deepfm_takes_one_field_both_as_a_number_and_as_ids():
    model = es.DeepFMEstimator(es.BinaryClassHead(), [], [A, B, fc.numeric_column("a")])

    model.train(({"a": [1, 2], "b": [3, 4]}, [0, 1]))

    assert model.get_variable_value("linear/a").shape == (1, 1)
    assert np.flatnonzero(model.get_variable_value("linear/a_indicator")).tolist() == [1, 2]


def test_l2_shrinks_the_rows_in_the_batch_and_nothing_else():
    def after_a_step(l2):
        column = fc.embedding_column(A.categorical_column, 2, initializer=2.0)
        optimizer = optax.chain(es.optimizers.add_l2(l2), optax.sgd(0.1))
        model = es.DNNRegressor([], [column], optimizer=optimizer).train(
            ({"a": [1, 1, 5]}, [9] * 3)
        )
        return model.get_variable_value(column), model.get_variable_value("dnn/logits/kernel")

    (plain, kernel), (penalized, same_kernel) = after_a_step(0.0), after_a_step(0.25)

    expected = np.zeros((8, 2))
    expected[[1, 5]] = -0.1 * 2 * 0.25 * 2.0
    np.testing.assert_allclose(penalized - plain, expected, atol=1e-6)
    np.testing.assert_array_equal(kernel, same_kernel)


def test_din_refuses_a_checkpoint_whose_pairs_came_in_another_order(tmp_path):
    a, b = (fc.embedding_column(fc.categorical_column_with_identity(k, 2), 1) for k in "ab")
    p, q = (
        fc.embedding_column(fc.sequence_categorical_column_with_identity(k, 2), 1) for k in "pq"
    )
    data = {"a": [0], "b": [1], "p": [[0]], "q": [[1]]}, [1.0]

    def din(candidates, histories):
        pairs = {"candidate_columns": candidates, "history_columns": histories}
        return es.DINEstimator(es.RegressionHead(), [], model_dir=tmp_path, **pairs)

    trained = din([a, b], [p, q]).train(data)

    assert din([a, b], [p, q]).evaluate(data) == trained.evaluate(data)
    with pytest.raises(es.CheckpointError, match=r"`history_columns\[0\]` was 'p_embedding'"):
        din([a, b], [q, p]).evaluate(data)
