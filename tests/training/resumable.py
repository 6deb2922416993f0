"""A run with all that makes exact resuming hard."""

import jax
import numpy as np
import optax

import estimators as es
from estimators import feature_column as fc


def write_files(folder):
    random = np.random.default_rng(0)
    for file in range(3):
        users = random.zipf(1.2, 700) % (30 + 900 * file)
        lines = [
            f"u{u},{'|'.join(map(str, range(u % 4)))},{random.normal():.3f},{u % 2}\n"
            for u in users
        ]
        (folder / f"part-{file}.csv").write_text("user,tags,age,y\n" + "".join(lines))


def dataset(folder, epochs=12):
    options = {"batch_size": 100, "shuffle": True, "shuffle_buffer": 600}
    return es.Dataset(
        f"{folder}/part-*.csv", "y", epochs=epochs, separators={"tags": "|"}, **options
    )


def estimator(model_dir):
    user, tags = (fc.categorical_column_with_vocabulary(key) for key in ("user", "tags"))
    return es.DNNClassifier(
        [8],
        [fc.embedding_column(user, 4), fc.embedding_column(tags, 2), fc.numeric_column("age")],
        model_dir,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.05, 300)),
        dropout=0.2,
        batch_norm=True,
        gradient_clip_norm=0.5,
        config=es.RunConfig(save_checkpoints_steps=3, keep_checkpoint_max=2),
    )


def train_aloud(files, model_dir, pipe, compile_cache):
    """Trains in a process of its own, and sends the number of each step."""

    class Announce(es.Hook):
        def after_step(self, run):
            pipe.send(run.step)

    jax.config.update("jax_compilation_cache_dir", compile_cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    estimator(model_dir).train(dataset(files), [Announce()], resume=True)
