"""Warm starts into a model with other columns, and vectors that go in and out by word."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import write_checkpoint
from estimators.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore:Not in .* so starting afresh")

RANDOM = np.random.default_rng(0)
FEATURES = {key: RANDOM.normal(size=12).astype(np.float32) for key in ("a", "m", "z")}
FEATURES |= {key: RANDOM.choice(list("pqrs"), 12).tolist() for key in ("b", "kind", "word")}
BATCH = FEATURES, np.arange(12) % 2
A, M, Z = map(fc.numeric_column, "amz")
KERNEL = "dnn/hiddenlayer_0/kernel"


def listed(key, words="pqr"):
    return fc.categorical_column_with_vocabulary_list(key, list(words), num_oov_buckets=1)


def logits(model, **changes):
    return np.array([own["logits"] for own in model.predict(FEATURES | changes)])


def ensemble(columns, **options):
    """Three members, each with its own scale of the inputs and its own kernel."""

    class Members(nn.Module):
        @nn.compact
        def __call__(self, x):
            scale = self.param("scale", nn.initializers.ones, (3, x.shape[1]))
            kernel = self.param("kernel", nn.initializers.normal(1), (3, x.shape[1], 3))
            return jnp.einsum("bki,kiu->bku", x[:, None] * scale[None], kernel)

    def model_fn(features, labels, mode, params):
        x = nn.BatchNorm(mode != es.ModeKeys.TRAIN)(es.input_layer(features, columns))
        found = nn.Dense(1)(jnp.tanh(Members(name="members")(x)).mean(axis=1))
        return es.BinaryClassHead().create_estimator_spec(features, mode, found, labels)

    return es.Estimator(model_fn, feature_columns=columns, **options)


HEAD = es.BinaryClassHead()
MODELS = {
    "dnn": lambda columns, **options: es.DNNClassifier([8, 3], columns, **options),
    "combined": lambda columns, **options: es.DNNLinearCombinedClassifier(
        linear_feature_columns=[*columns, listed("kind")],
        dnn_feature_columns=columns,
        dnn_hidden_units=[4],
        **options,
    ),
    "dcn": lambda columns, **options: es.DCNEstimator(
        head=HEAD, feature_columns=columns, hidden_units=[4], **options
    ),
    "deepfm": lambda columns, **options: es.DeepFMEstimator(
        head=HEAD, feature_columns=columns, hidden_units=[4], **options
    ),
    "mmoe": lambda columns, **options: es.MMoEEstimator(
        head=HEAD, feature_columns=columns, hidden_units=[2], expert_units=[4], **options
    ),
    "ensemble": ensemble,
}


@pytest.mark.parametrize("name", MODELS)
def test_adding_columns_changes_no_prediction(name, tmp_path):
    columns = [M, fc.embedding_column(listed("word"), 2), fc.indicator_column(listed("kind"))]
    old = MODELS[name](columns, model_dir=tmp_path).train(BATCH, steps=3)
    # A new embedding takes part in DeepFM's dot products, which have no weights to be zero.
    added = [A, Z, *([] if name == "deepfm" else [fc.embedding_column(listed("b"), 2)])]

    new = MODELS[name]([*columns, *added], warm_start_from=tmp_path)

    np.testing.assert_allclose(logits(new), logits(old), atol=1e-5)
    if name == "ensemble":  # Only what is summed starts at zero, or the column could never train.
        assert (new.get_variable_value("members/scale")[:, 0] == 1).all()
        assert new.train(BATCH).get_variable_value("members/kernel")[:, 0].all()


@pytest.mark.parametrize("include_slots", [False, True])
def test_adding_learned_columns_to_an_averaged_ensemble_changes_no_prediction(
    include_slots, tmp_path
):
    def model(number, word, *others, **options):
        hashed = fc.categorical_column_with_hash_bucket(word, 1000)
        columns = [
            fc.piecewise_linear_column(fc.numeric_column(number, normalizer_fn="robust"), 2, 4),
            fc.embedding_column(fc.categorical_column_with_vocabulary(word, grow=True), 2),
            fc.target_statistics_column(hashed),
            *others,
        ]
        # A dead ReLU would keep its new weights at zero.
        options |= {"activation_fn": "tanh", "optimizer": optax.adamw(0.1)}
        return es.EnsembleEstimator(HEAD, [4], columns, members=3, average_steps=9, **options)

    class Stop(es.Hook):
        def begin(self, run):
            run.request_stop()

    old = model("m", "word", model_dir=tmp_path).train([BATCH] * 5)
    start = es.WarmStartSettings(tmp_path, include_slots=include_slots)
    new = model("a", "b", *old.feature_columns, warm_start_from=start)

    new.train(BATCH, [Stop()])  # The new columns learn from the data, and no step is taken.

    np.testing.assert_allclose(logits(new), logits(old), atol=1e-5)
    lead, old_lead = new.get_slot(KERNEL, "lead"), old.get_slot(KERNEL, "lead")
    assert old_lead.any()
    assert not lead[:, :6].any()
    assert (lead[:, 6:] == old_lead * include_slots).all()
    assert new.train([BATCH] * 2).get_variable_value(KERNEL)[:, :6].all()


def test_rows_and_slots_follow_their_columns_and_words_though_the_shape_stays(tmp_path):
    optimizer = optax.adagrad(0.1, initial_accumulator_value=0.25)
    before = [A, fc.indicator_column(listed("kind", "pqr")), M]
    old = es.DNNClassifier([6], before, tmp_path, optimizer=optimizer).train(BATCH, steps=3)
    after = [fc.indicator_column(listed("kind", "rsp")), M, Z]

    settings = es.WarmStartSettings(tmp_path, include_slots=True)
    new = es.DNNClassifier([6], after, optimizer=optimizer, warm_start_from=settings)

    new.evaluate(BATCH)
    kept, sources, fresh = [0, 2, 3, 4], [3, 1, 4, 5], [1, 5]
    kernel, slot = new.get_variable_value(KERNEL), new.get_slot(KERNEL, "sum_of_squares")
    assert (kernel[kept] == old.get_variable_value(KERNEL)[sources]).all()
    assert (slot[kept] == old.get_slot(KERNEL, "sum_of_squares")[sources]).all()
    assert not kernel[fresh].any()
    assert (slot[fresh] == 0.25).all()


def test_a_renamed_embedding_keeps_its_rows_of_the_first_layer(tmp_path):
    old = es.DNNClassifier([4], [M, fc.embedding_column(listed("word"), 2)], tmp_path).train(BATCH)
    names = {"embeddings/b_embedding": "embeddings/word_embedding"}
    settings = es.WarmStartSettings(tmp_path, var_name_to_prev_var_name=names)

    new = es.DNNClassifier([4], [M, fc.embedding_column(listed("b"), 2)], warm_start_from=settings)

    np.testing.assert_allclose(logits(new, b=FEATURES["word"]), logits(old), atol=1e-6)


def test_weights_that_cannot_be_moved_by_column_get_a_warning(tmp_path):
    def model(keys, **options):
        columns = [fc.embedding_column(listed(key), 2) for key in keys]
        return es.DLRMEstimator(head=HEAD, feature_columns=columns, hidden_units=[2], **options)

    model(["kind", "word"], model_dir=tmp_path).train(BATCH)

    with pytest.warns(UserWarning, match="'b_embedding', 'kind_embedding' differs"):
        model(["b", "kind"], warm_start_from=tmp_path).get_variable_names()


def test_a_checkpoint_that_does_not_list_its_input_layers_is_followed_too(tmp_path):
    old = MODELS["combined"]([M, Z], model_dir=tmp_path / "old").train(BATCH)
    saved = es.open_checkpoint(tmp_path / "old")
    del saved.metadata["input_layers"]
    write_checkpoint(tmp_path / "released", saved.arrays, saved.metadata)

    new = MODELS["combined"]([A, M, Z], warm_start_from=tmp_path / "released")

    np.testing.assert_allclose(logits(new), logits(old), atol=1e-6)


def test_pretrained_rows_are_matched_by_word_and_the_others_start_as_usual():
    def table(**options):
        columns = es.compile_columns([fc.embedding_column(listed("word"), 2, **options)])
        return np.asarray(columns.init(jax.random.key(0))["word_embedding"])

    found = table(pretrained=(["r", "other", "p"], [[1, 2], [3, 4], [5, 6]]))

    assert found[[0, 2]].tolist() == [[5, 6], [1, 2]]
    assert (found[[1, 3]] == table()[[1, 3]]).all()


def test_words_that_are_admitted_later_start_from_their_pretrained_vectors(tmp_path):
    pq.write_table(
        pa.table({"id": [7, 8], "x": [1.0, 3.0], "y": [2.0, 4.0]}), tmp_path / "v.parquet"
    )
    ids = fc.categorical_column_with_vocabulary("word", grow=True)
    column = fc.embedding_column(ids, 2, pretrained=tmp_path / "v.parquet", trainable=False)

    model = es.DNNClassifier([], [column]).train(({"word": ["8.0"]}, [1]))
    model.train(({"word": ["7.0"]}, [1]))

    assert model.get_variable_value(column)[:2].tolist() == [[3, 4], [1, 2]]


@pytest.mark.parametrize("exported", [False, True])
def test_vectors_go_out_by_the_command_and_come_back_by_a_config(exported, tmp_path):
    ids = fc.categorical_column_with_vocabulary("word", grow=True)
    column = fc.embedding_column(ids, 3, pretrained=(["p"], np.ones((1, 3))))
    model = es.DNNClassifier([], [column], tmp_path / "old").train(BATCH)
    path = model.export(tmp_path / "export") if exported else model.model_dir
    vectors = dict(zip(model.get_vocabulary(ids), model.get_variable_value(column), strict=False))

    result = CliRunner().invoke(app, ["embeddings", path, "word", "-o", f"{tmp_path}/v.parquet"])

    assert result.exit_code == 0, result.output
    written = pq.read_table(tmp_path / "v.parquet").to_pylist()
    assert written == [{"word": word, "vector": own.tolist()} for word, own in vectors.items()]
    words = {"type": "vocabulary_list", "vocabulary_list": ["s", "p"]}
    entry = {"type": "embedding", "categorical_column": words, "dimension": 3}
    config = {
        "data": {"train": "unused.csv", "label": "y"},
        "columns": {"word": entry | {"pretrained": "v.parquet", "trainable": False}},
        "model": {"type": "DNNClassifier", "hidden_units": []},
    }
    (tmp_path / "new.yaml").write_text(json.dumps(config))
    new = es.from_config(tmp_path / "new.yaml").estimator.train(BATCH)
    assert (new.get_variable_value("word_embedding") == [vectors["s"], vectors["p"]]).all()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"word": ["p", "p"], "vector": [[1, 2], [3, 4]]}, "2 vectors for 'p'"),
        ({"word": ["p"], "vector": [[1, 2, 3]]}, r"`dimension` 2 .* \(1, 3\)"),
        ({"word": ["p", "q"], "vector": [[1, 2], [3]]}, "of one length"),
        ({"word": ["p", "q"], "vector": [[1, 2], None]}, "of one length"),
        ({"word": ["p", "q"], "vector": [[1, 2], [3, None]]}, "NaN or infinity for 'q'"),
        ({"word": ["p", None], "vector": [[1, 2], [3, 4]]}, "no word in row 1"),
        ({"word": ["p"]}, "must have rows with"),
        (None, "cannot be read as Parquet"),
    ],
)
def test_a_bad_file_of_vectors_is_refused(columns, message, tmp_path):
    if columns:
        pq.write_table(pa.table(columns), tmp_path / "v.parquet")
    column = fc.embedding_column(listed("word"), 2, pretrained=tmp_path / "v.parquet")

    with pytest.raises(es.ConfigError, match=f"v.parquet.*{message}"):
        es.compile_columns([column]).init(jax.random.key(0))


def test_a_hashed_column_has_no_words():
    hashed = fc.categorical_column_with_hash_bucket("word", 10)
    model = es.LinearClassifier([hashed]).train(BATCH)

    with pytest.raises(es.ConfigError, match="has no words"):
        fc.embedding_column(hashed, 2, pretrained=(["p"], [[1, 2]]))
    with pytest.raises(es.ConfigError, match="has no vocabulary"):
        model.get_vocabulary(hashed)
    with pytest.raises(es.ConfigError, match="Did you mean 'word'"):
        model.get_vocabulary("wrod")
