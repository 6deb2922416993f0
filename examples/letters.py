"""Tells 26 capital letters apart by 16 measurements of their pictures.

    python examples/letters.py FOLDER

FOLDER holds `letter-recognition.data`: "Letter Recognition" in the UCI Machine Learning Repository
(Slate, 1991; CC BY 4.0). As is usual, the first 16,000 rows train and the last 4,000 test.
"""

import string
import sys
from pathlib import Path

import optax
import pyarrow.csv

import estimators as es
from estimators import feature_column as fc

MEASURES = [f"measure_{i}" for i in range(16)]
TRAIN_ROWS, STEPS = 16_000, 2_500


def main(folder: Path) -> dict[str, float]:
    no_header = pyarrow.csv.ReadOptions(column_names=["letter", *MEASURES])
    table = pyarrow.csv.read_csv(folder / "letter-recognition.data", no_header)

    model = es.DNNClassifier(
        hidden_units=[256, 128],
        feature_columns=[fc.numeric_column(key, normalizer_fn="standard") for key in MEASURES],
        n_classes=26,
        label_vocabulary=list(string.ascii_uppercase),
        optimizer=optax.adamw(optax.cosine_decay_schedule(0.01, STEPS), weight_decay=0.05),
    )
    model.train(es.Dataset(table[:TRAIN_ROWS], "letter", batch_size=128, shuffle=True), steps=STEPS)
    return model.evaluate(es.Dataset(table[TRAIN_ROWS:], "letter"))


if __name__ == "__main__":
    print(f"Accuracy: {main(Path(sys.argv[1]))['accuracy']:.4f}")
