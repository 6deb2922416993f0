"""One of several processes, which counts what it reads, packs, sends and stores."""

import collections
import json
import sys
from pathlib import Path

import numpy as np
import optax

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import arrays, folders, writer
from estimators.data import rows
from estimators.distributed import hosts
from estimators.encoding.encoder import Encoder
from estimators.encoding.packer import Packer

SHARE, STEPS, ROWS, WIDTH, BLOCK_BYTES = 32, 12, 4096, 8, 2**14
counts = collections.Counter()


def table(processes):
    """Half way through, the bags of process 1 grow, so that all must agree on a new layout."""
    random, size = np.random.default_rng(0), processes * SHARE * STEPS
    ids = random.zipf(1.2, size) % (processes * ROWS)
    longer = np.arange(size) // (SHARE * STEPS // 2) == 3
    bags = [[own, *range(3 * long)] for own, long in zip(ids.tolist(), longer, strict=True)]
    return {"id": ids, "bag": bags, "y": random.integers(2, size=size)}


def model(processes, model_dir=None, **options):
    ids = [fc.categorical_column_with_identity(key, processes * ROWS) for key in ("id", "bag")]
    return es.DNNClassifier(
        [4],
        fc.shared_embeddings(ids, WIDTH),
        model_dir,
        optimizer=optax.adagrad(0.5),
        config=es.RunConfig(min_sharded_rows=100),
        **options,
    )


def count(owner, name, figure, measure):
    original = getattr(owner, name)

    def counted(*arguments, **options):
        counts[figure] += measure(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, counted)


def main(folder, name, address, processes, me):
    es.join_cluster(address, processes, me)
    arrays.BLOCK_BYTES = writer.BLOCK_BYTES = BLOCK_BYTES
    count(Encoder, "encode", "rows encoded", lambda _, records: records.size)
    count(Packer, "pack", "rows packed", lambda _, own, *__: rows.count(own))
    count(hosts.Channel, "exchange", "rows sent", lambda _, header, body=b"": len(body))
    count(
        folders, "write_chunk", "bytes written", lambda _, __, blocks: sum(b.size for b in blocks)
    )
    count(folders, "_read_block", "bytes read", lambda *arguments: arguments[-1].size)
    data = es.Dataset(folder / "rows.parquet", "y", batch_size=processes * SHARE)

    model(processes, folder / "model").train(data)
    found = dict(counts)
    restored = model(processes, folder / "model").train(data, max_steps=STEPS)
    found["bytes read"] = counts["bytes read"]
    found["metrics"] = restored.evaluate(data)
    found["step after damage"] = fall_back(folder / "model", restored, data, processes)
    (folder / f"{name}.json").write_text(json.dumps(found))


def fall_back(folder, restored, data, processes):
    """Damages a block that only one process reads."""
    restored.train(data, steps=1)
    if hosts.index() == 0:
        [file] = folder.glob(f"step-{STEPS + 1}/data-*/2/0")
        file.write_bytes(bytes(BLOCK_BYTES))
    hosts.anywhere(False)
    return model(processes, folder).evaluate(data)["global_step"]


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], *map(int, sys.argv[4:]))
