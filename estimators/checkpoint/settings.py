"""Says which variables a warm start brings, and from where."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from estimators.checkpoint.tensorflow.variables import their_names
from estimators.checkpoint.vocabulary import VocabInfo
from estimators.errors import ConfigError

EVERYTHING = ".*"

_THEIR_SCOPES = re.compile("input_layer|input_from_feature_columns|embedding_weights|linear_model")


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """Which variables to take from another model. Names may be ours or TensorFlow's.

    Attributes:
        ckpt_to_initialize_from: A model folder or a checkpoint, ours or TensorFlow's; or a
            dict from names to arrays.
        vars_to_warm_start: A regular expression that matches the start of the names, or a
            list of them. `None` takes only the variables that have a `VocabInfo`.
        var_name_to_vocab_info: The variables whose vocabulary has changed.
        var_name_to_prev_var_name: The variables that had another name.
        include_slots: Whether to bring their optimizer slots, and the step.
    """

    ckpt_to_initialize_from: str | os.PathLike[str] | Mapping[str, Any]
    vars_to_warm_start: str | Sequence[str] | None = EVERYTHING
    var_name_to_vocab_info: Mapping[str, VocabInfo] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None
    include_slots: bool = False

    def __post_init__(self) -> None:
        source = self.ckpt_to_initialize_from
        if not source or not isinstance(source, str | os.PathLike | Mapping):
            raise ConfigError(f"A warm start needs a path or a dict of arrays, got {source!r}.")
        for pattern in patterns(self):
            try:
                re.compile(pattern + "")
            except (re.error, TypeError) as error:
                raise ConfigError(
                    f"`vars_to_warm_start` takes regular expressions, got {pattern!r}: {error}."
                ) from error
        for field, kind in (
            ("var_name_to_vocab_info", VocabInfo),
            ("var_name_to_prev_var_name", str),
        ):
            given = getattr(self, field) or {}
            if not isinstance(given, Mapping) or not all(
                isinstance(name, str) and isinstance(value, kind) for name, value in given.items()
            ):
                raise ConfigError(f"`{field}` must map names to {kind.__name__}, got {given!r}.")
        if not patterns(self) and not self.var_name_to_vocab_info:
            raise ConfigError(
                "The warm start selects nothing. Give `vars_to_warm_start` a pattern, or "
                "`var_name_to_vocab_info` a variable."
            )


def patterns(settings: WarmStartSettings) -> list[str]:
    """Returns `vars_to_warm_start` as a list."""
    given = settings.vars_to_warm_start
    if isinstance(given, Sequence) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def matches(pattern: str, variable: str, from_tensorflow: bool) -> bool:
    """Whether a pattern selects one of our variables.

    A table is under `embeddings/` for us and under `dnn/` for TensorFlow. So a pattern that has
    a scope of one side is matched against that side's names, and any other also against the
    source's.

    >>> [matches("dnn/", "embeddings/city_embedding", source) for source in (False, True)]
    [False, True]
    """
    # TensorFlow matches patterns against a name that ends in the number of an output.
    theirs = [name + end for name in their_names(variable) for end in ("", ":0")]
    if _THEIR_SCOPES.search(pattern):
        # If a pattern excludes a scope, a spelling without that scope must not slip through.
        excludes = "(?!" in pattern or "(?<!" in pattern
        names = theirs[:1] if excludes else [variable, *theirs]
    elif "embeddings" in pattern or (variable.startswith("embeddings/") and not from_tensorflow):
        names = [variable]
    else:
        names = [variable, *theirs]
    if any(re.match(pattern, name) for name in names):
        return True
    layer, _, leaf = variable.rpartition("/")
    is_statistic = leaf in ("mean", "var") and "batchnorm" in layer.lower()
    return is_statistic and any(
        matches(pattern, f"{layer}/{weight}", from_tensorflow) for weight in ("scale", "bias")
    )
