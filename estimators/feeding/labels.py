"""Reads labels and example weights, through the model's head if it has one."""

from collections.abc import Sequence

import numpy as np

from estimators.data import SOLE_LABEL, Field, Records, Rows, buffers
from estimators.data.arrays import LabelShapes
from estimators.encoding.packer import EXTRAS, LABELS
from estimators.encoding.statistics import Moments
from estimators.encoding.values import flatten
from estimators.errors import DataError
from estimators.heads import Head, MultiClassHead, MultiHead
from estimators.heads.single_head import SingleHead
from estimators.step.model import label_topic


class LabelReader:
    """Encodes the labels of one input, and gives them the shape that they were fed in."""

    def __init__(self, head: Head | None, shapes: LabelShapes) -> None:
        self._head, self._shapes = head, shapes
        self._by_head = {} if head is None else {field.key: field for field in head.label_fields()}
        self._own_key = SOLE_LABEL
        if isinstance(head, SingleHead) and SOLE_LABEL not in shapes and shapes:
            if head.name in shapes or len(shapes) == 1:
                self._own_key = head.name if head.name in shapes else next(iter(shapes))
            self._by_head = {self._own_key: head.label_field(self._own_key)}
        self._plain = [
            Field(key, "number", label=True) for key in shapes if key not in self._by_head
        ]
        self.fields = (
            *self._by_head.values(),
            *self._plain,
            *(head.weight_fields() if head else ()),
        )

    def encode(self, records: Records) -> Rows:
        labels = {field.key: _plain_label(field, records) for field in self._plain}
        weights = {} if self._head is None else self._head.encode_weights(records)
        labels = {key: self._shaped(key, v) for key, v in (labels | self.by_head(records)).items()}
        if self._own_key not in (SOLE_LABEL, getattr(self._head, "name", None)):
            labels = {SOLE_LABEL: labels[self._own_key]}
        extras = {EXTRAS + key: value for key, value in weights.items()}
        return {LABELS + key: value for key, value in labels.items()} | extras

    def by_head(self, records: Records) -> dict[str, np.ndarray]:
        """Returns the labels that the head encodes."""
        if isinstance(self._head, SingleHead):
            return {self._own_key: self._head.encode_label(records, self._own_key)}
        return {} if self._head is None else self._head.encode_labels(records)

    def targets(self, records: Records) -> np.ndarray:
        """Returns all labels side by side, with a place for each class of a `MultiClassHead`."""
        labels = {field.key: _plain_label(field, records) for field in self._plain}
        parts = self._head.heads if isinstance(self._head, MultiHead) else [self._head]
        for head, (key, label) in zip(parts, self.by_head(records).items(), strict=False):
            labels[key] = label
            if isinstance(head, MultiClassHead):
                labels[key] = label == np.arange(head.logits_dimension)
        return np.hstack(list(labels.values()), dtype=float)

    def _shaped(self, key: str, label: np.ndarray) -> np.ndarray:
        shape = self._shapes.get(key)
        if shape is None or np.prod(shape, dtype=int) != label.shape[1]:
            shape = () if label.shape[1] == 1 else label.shape[1:]
        return label.reshape(len(label), *shape)

    def learners(self) -> dict[str, "_LabelMoments"]:
        """Returns a learner for each label that its head scales."""
        scaled = {} if self._head is None else self._head.scaled_labels()
        return {
            label_topic(moments): _LabelMoments(self, key or self._own_key)
            for key, moments in scaled.items()
        }


class _LabelMoments:
    def __init__(self, reader: LabelReader, key: str) -> None:
        self._reader, self._key, self._moments = reader, key, Moments(1)
        self.fields: Sequence[Field] = reader.fields

    def add(self, records: Records) -> None:
        labels = self._reader.by_head(records)[self._key]
        if not self._moments.count.any():
            self._moments = Moments(labels.shape[1])
        self._moments.add(labels)

    def result(self) -> list[list[float]]:
        deviation = self._moments.deviation
        moments = [self._moments.mean, np.where(deviation > 0, deviation, 1)]
        return np.array(moments, np.float32).tolist()


def _plain_label(field: Field, records: Records) -> np.ndarray:
    """Returns `int32` or `float32[rows, k]` for a label that no head reads."""
    given, offsets = flatten(records.columns[field])
    numbers = buffers.numbers(given)
    lengths = np.diff(offsets)
    label = numbers.astype(np.int32 if numbers.dtype.kind == "i" else np.float32)
    subject = f"the label {field.key!r}" if field.key else "the label"
    if (uneven := np.flatnonzero(lengths != max(lengths[0], 1))).size:
        raise DataError(
            f"{records.where(int(uneven[0]))}: {subject} has {lengths[uneven[0]]} values. Each "
            "example needs the same number of them, and at least one."
        )
    bad = label != numbers if label.dtype == np.int32 else ~np.isfinite(label)
    if bad.any():
        raise DataError(
            f"{records.where(int(bad.argmax() // lengths[0]))}: {subject} is missing, or no finite "
            "32-bit number. Mend it, or skip missing ones with `skip_missing_labels=True`."
        )
    return label.reshape(records.size, -1)
