"""`tf.estimator` in TensorFlow 2.15, with batched parsing on all cores and prefetching."""

import shutil
import tempfile

import numpy as np
import tensorflow as tf

from benchmarks import spec
from benchmarks.spec import BAGS, BUCKETS, CROSSES, DIMENSION, HIDDEN, NUMBERS, RATE, WORDS

fc, optimizers, AUTOTUNE = tf.feature_column, tf.keras.optimizers.legacy, tf.data.AUTOTUNE
tf.get_logger().setLevel("ERROR")
QUIET = tf.estimator.RunConfig(save_summary_steps=0, log_step_count_steps=None)


def _columns(words=WORDS):
    hashed = [fc.categorical_column_with_hash_bucket(key, BUCKETS) for key in words]
    return [*(fc.embedding_column(c, DIMENSION) for c in hashed), *map(fc.numeric_column, NUMBERS)]


def _deep(model_dir, words=WORDS):
    options = {"optimizer": lambda: optimizers.Adagrad(RATE), "config": QUIET}
    return tf.estimator.DNNClassifier(HIDDEN, _columns(words), str(model_dir), **options)


def _csv(path, size, words=WORDS):
    def parse(lines):
        defaults = [0, *[0.0] * len(NUMBERS), *[""] * len(words)]
        label, *fields = tf.io.decode_csv(lines, defaults, use_quote_delim=False)
        features = dict(zip([*NUMBERS, *words], fields, strict=True))
        split = {k: tf.strings.split(features[k], "|").to_sparse() for k in words if k in BAGS}
        return features | split, label

    lines = tf.data.TextLineDataset(str(path), buffer_size=1 << 22).skip(1).batch(size)
    return lines.map(parse, num_parallel_calls=AUTOTUNE)


def _records(path, size):
    features = {key: tf.io.FixedLenFeature([], tf.string) for key in WORDS}
    features |= {key: tf.io.FixedLenFeature([], tf.float32) for key in NUMBERS}
    features["label"] = tf.io.FixedLenFeature([], tf.int64)

    def parse(records):
        parsed = tf.io.parse_example(records, features)
        return parsed, parsed.pop("label")

    records = tf.data.TFRecordDataset(str(path), buffer_size=1 << 22).batch(size)
    return records.map(parse, num_parallel_calls=AUTOTUNE)


class _AfterStep(tf.estimator.SessionRunHook):
    def __init__(self, function):
        self._function, self._step = function, 0

    def after_run(self, context, values):
        self._step += 1
        self._function(self._step)


def _train(model, dataset, size, epoch=0, share=1):
    window = spec.Window(spec.steps_per_epoch(size) // share, size, epoch)
    model.train(lambda: dataset().prefetch(AUTOTUNE), [_AfterStep(window.after_step)])
    return {"speed": window.speed}


def _held_out(model, folder):
    return {"loss": float(model.evaluate(lambda: _csv(folder / "test.csv", 1024))["average_loss"])}


def csv(folder, size):
    shutil.rmtree(folder / "tensorflow", ignore_errors=True)
    model = _deep(folder / "tensorflow")
    return _train(model, lambda: _csv(folder / "train.csv", size), size) | _held_out(model, folder)


def cached(folder, size):
    return _train(
        _deep(SCRATCH.name), lambda: _csv(folder / "train.csv", size).cache().repeat(2), size, 1
    )


def tfrecord(folder, size):
    return _train(_deep(SCRATCH.name), lambda: _records(folder / "train.tfrecord", size), size)


def wide_and_deep(folder, size):
    model = tf.estimator.DNNLinearCombinedClassifier(
        SCRATCH.name,
        linear_feature_columns=[fc.crossed_column(keys, BUCKETS) for keys in CROSSES],
        linear_optimizer=lambda: optimizers.Ftrl(RATE),
        dnn_feature_columns=_columns(),
        dnn_optimizer=lambda: optimizers.Adagrad(RATE),
        dnn_hidden_units=HIDDEN,
        config=QUIET,
    )
    return _train(model, lambda: _csv(folder / "train.csv", size), size) | _held_out(model, folder)


def bags(folder, size):
    return _train(
        _deep(SCRATCH.name, BAGS), lambda: _csv(folder / "bags.csv", size, BAGS), size, share=2
    )


def start(folder, size):
    first_step = _AfterStep(lambda _: spec.report_first_step())
    _deep(folder / "start").train(lambda: _csv(folder / "train.csv", size), [first_step])


def predict_file(folder, size):
    batches = _deep(folder / "tensorflow").predict(
        lambda: _csv(folder / "long.csv", 4096).prefetch(AUTOTUNE),
        predict_keys="logistic",
        yield_single_examples=False,
    )
    with open(folder / "predicted.csv", "w") as file:
        for batch in batches:
            file.write("\n".join(map("{:.7g}".format, batch["logistic"][:, 0].tolist())) + "\n")
    return {}


def predict_row(folder, size):
    def receiver():
        types = dict.fromkeys(WORDS, tf.string) | dict.fromkeys(NUMBERS, tf.float32)
        inputs = {key: tf.compat.v1.placeholder(dtype, [None]) for key, dtype in types.items()}
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    loaded = tf.saved_model.load(
        _deep(folder / "tensorflow").export_saved_model(SCRATCH.name, receiver)
    )
    row = {key: ["0badcafe"] for key in WORDS} | {key: [0.5] for key in NUMBERS}

    def predict():
        tensors = {key: tf.constant(value) for key, value in row.items()}
        return loaded.signatures["predict"](**tensors)["logistic"].numpy()

    return {"seconds": spec.median_seconds(predict)}


def write_tfrecord(folder, size):
    with tf.io.TFRecordWriter(str(folder / "train.tfrecord")) as writer:
        for features, labels in _csv(folder / "train.csv", size).as_numpy_iterator():
            for row in np.arange(len(labels)):
                example = tf.train.Example()
                fields = example.features.feature
                fields["label"].int64_list.value.append(labels[row])
                for key in NUMBERS:
                    fields[key].float_list.value.append(features[key][row])
                for key in WORDS:
                    fields[key].bytes_list.value.append(features[key][row])
                writer.write(example.SerializeToString())
    return {}


if __name__ == "__main__":
    SCRATCH = tempfile.TemporaryDirectory()
    cases = (
        csv,
        cached,
        tfrecord,
        wide_and_deep,
        bags,
        start,
        predict_file,
        predict_row,
        write_tfrecord,
    )
    spec.serve({case.__name__.replace("_", " "): case for case in cases})
