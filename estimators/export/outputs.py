"""What an export keeps of a head, and the signatures that TensorFlow Serving's clients ask for."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from estimators import heads, registry
from estimators.encoding.column import Column

DEFAULT = "serving_default"
Method = Literal["predict", "classify", "regress"]


class Signature(NamedTuple):
    """A method of TensorFlow Serving, and the prediction key behind each of its outputs."""

    method: Method
    outputs: Mapping[str, Any]

    @property
    def method_name(self) -> str:
        return f"tensorflow/serving/{self.method}"


def plain_head(head: heads.Head | None) -> Any:
    """Returns a head that holds no code, and decodes predictions as `head` does."""
    if head is None:
        return None
    if not registry.is_built_in(type(head).decode_predictions):
        if registry.full_name("head", type(head)) and dataclasses.is_dataclass(head):
            code = [k for k, v in vars(head).items() if callable(v) or isinstance(v, Column)]
            fields = {field.name for field in dataclasses.fields(head)}
            return dataclasses.replace(head, **dict.fromkeys(fields & {*code, "metrics"}))
        warnings.warn(
            f"An export cannot hold the Python code of `{type(head).__name__}.decode_predictions`, "
            "so it lacks the predictions which that adds. Register the head to keep them.",
            stacklevel=2,
        )
    match head:
        case heads.MultiHead():
            return heads.MultiHead([plain_head(part) for part in head.heads])
        case heads.BinaryClassHead():
            return heads.BinaryClassHead(label_vocabulary=head.label_vocabulary, name=head.name)
        case heads.MultiClassHead() | heads.MultiLabelHead():
            one = isinstance(head, heads.MultiClassHead)
            kind = heads.MultiClassHead if one else heads.MultiLabelHead
            return kind(head.n_classes, label_vocabulary=head.label_vocabulary, name=head.name)
    return heads.RegressionHead(head.logits_dimension, name=getattr(head, "name", None))


def signatures(head: Any, keys: Sequence[Any]) -> dict[str, Signature]:
    """Returns the signatures that `tf.estimator` gives a model with this head and these keys.

    >>> sorted(signatures(heads.RegressionHead(), ["predictions"]))
    ['predict', 'regression', 'serving_default']
    """
    predict = Signature("predict", {output_name(key): key for key in keys})
    if not isinstance(head, heads.MultiHead):
        return _of_one_head(head, predict.outputs)
    found = {"predict": predict}
    for part in head.heads:
        own = {key[1]: key for key in keys if isinstance(key, tuple) and key[0] == part.name}
        for name, signature in _of_one_head(part, own).items():
            found[str(part.name) if name == DEFAULT else f"{part.name}/{name}"] = signature
    return found | {DEFAULT: found[str(head.heads[0].name)]}


def _of_one_head(head: Any, keys: Mapping[str, Any]) -> dict[str, Signature]:
    found = {}
    classes = "classes" if isinstance(head, heads.MultiLabelHead) else "all_classes"
    if head and {classes, "probabilities"} <= keys.keys():
        outputs = {"classes": keys[classes], "scores": keys["probabilities"]}
        found["classification"] = Signature("classify", outputs)
    value = "logistic" if isinstance(head, heads.BinaryClassHead) else "predictions"
    if head and value in keys:
        found["regression"] = Signature("regress", {"outputs": keys[value]})
    found["predict"] = Signature("predict", keys)
    return found | {DEFAULT: next(iter(found.values()))}


def output_name(key: Any) -> str:
    """Returns a prediction's key as text.

    >>> output_name(("clicked", "logits"))
    'clicked/logits'
    """
    return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
