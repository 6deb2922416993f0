"""Whatever is done to a config, it loads, or one of our errors says where it is wrong."""

import random
import re

import pytest

import estimators as es

SEED_CONFIG = """\
model_dir: runs/a
data: {train: [a.csv], eval: {source: b.csv, skip_rows: 1}, label: y, label_map: {a: 1}, epochs: 2}
columns:
  n: &n {type: numeric, for_each: [a, b], shape: [1], default_value: 0}
  q: {type: bucketized, source_column: a, boundaries: [1, 2]}
  v: {type: vocabulary_list, vocabulary_list: [x, y], dtype: string}
  x: {type: crossed, keys: [q, v, {raw: z}], hash_bucket_size: 9}
  e: {type: embedding, categorical_column: x, dimension: 2, initializer: 0.1}
model:
  type: DNNEstimator
  head: {type: MultiClassHead, n_classes: 3, weight_column: w}
  hidden_units: [4]
  feature_columns: [n, e]
  optimizer: [{type: clip, max_delta: 1}, {type: Adam, learning_rate: 0.1}]
  embedding_lr_multipliers: {e: {type: cosine_decay, init_value: 1, decay_steps: 9}}
  warm_start_from: {ckpt_to_initialize_from: old, vars_to_warm_start: dnn}
train: {validation: 0.1, early_stopping: {patience: 2}, max_steps: 5}
run: {seed: 1, devices: all}
"""
VALUES = [
    *("", "null", "true", "-1", "0", "1e999", ".nan", "9" * 30, "9" * 5000, "0x1F", "''", "[]"),
    *("{}", "[[]]", "[null]", "{type: x}", "{type: []}", "{type: numeric}", "{raw: []}", "*n"),
    *("{type: sgd}", "{<<: *n}", "{<<: 1}", '"\\0"', '"\\ud800"', '"\\U99999999"', "(", "~x"),
    *("n", "e", "x", "for_each", "type", "key", "shared_embeddings", "MultiHead", "<<"),
]
MARKS = [*":,[]{}&*!|>'\"%@`#?-\t\n \\\0é", "---\n", "%YAML 9.9\n---\n", "\ufeff", "\u2028"]
_TOKEN = re.compile(r"[\w./]+|\[[^\[\]]*\]|\{[^{}]*\}")
_WORD = re.compile(r"[\w./]+")


def mutated(rng):
    text = SEED_CONFIG
    for _ in range(rng.choice([1, 1, 2])):
        if rng.random() < 0.8:
            start, stop = rng.choice(list(rng.choice([_TOKEN, _WORD]).finditer(text))).span()
            text = text[:start] + rng.choice(VALUES) + text[stop:]
        else:
            start = rng.randrange(len(text))
            text = text[:start] + rng.choice(MARKS) + text[start + rng.randrange(3) :]
    return text


@pytest.mark.parametrize("seed", range(3))
def test_only_our_errors_come_out(tmp_path, seed):
    rng, path, messages = random.Random(seed), tmp_path / "c.yaml", []
    for text in [SEED_CONFIG, *(mutated(rng) for _ in range(150))]:
        path.write_text(text, encoding="utf-8")
        try:
            es.from_config(path)
        except es.EstimatorsError as error:
            assert text != SEED_CONFIG
            messages.append(str(error))

    assert len(messages) > 50
    assert [message for message in messages if not message.startswith(str(path))] == []
