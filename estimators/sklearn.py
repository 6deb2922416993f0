"""`Classifier` and `Regressor` for scikit-learn. `fit` does what `init` and `train` do."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from estimators.config.experiment import from_config
from estimators.config.rewriting import rewritten
from estimators.data import Dataset, arrays, as_input
from estimators.errors import ConfigError, DataError, suggest
from estimators.explanation.black_box import BlackBox
from estimators.starter import starter_config

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError("This needs an extra: pip install 'jax-estimators[sklearn]'") from error

__all__ = ["Classifier", "Regressor"]

# The arguments that a grid search is likeliest to vary, and the setting that each replaces.
_SHORTCUTS = {
    "hidden_units": "model.hidden_units",
    "dropout": "model.dropout",
    "learning_rate": "model.optimizer.learning_rate",
    "weight_decay": "model.optimizer.weight_decay",
    "batch_size": "data.batch_size",
}
# `init` needs this many rows, to hold some out.
_LEAST_ROWS = 30


class _Model(BaseEstimator):
    def __init__(
        self,
        *,
        categories: Sequence[str | int] | None = None,
        numbers: Sequence[str | int] | None = None,
        hidden_units: Sequence[int] | None = None,
        dropout: float | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        settings: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.categories = categories
        self.numbers = numbers
        self.hidden_units = hidden_units
        self.dropout = dropout
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.batch_size = batch_size
        self.settings = settings
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, X: Any, labels: np.ndarray, *, classes: bool, names: Sequence[str] = ()) -> Self:
        """With `names` the labels are places among them, and the model knows each by its name."""
        table = self._table(X, reset=True)
        check_consistent_length(range(len(table)), labels)
        if len(np.unique(labels)) < 2:
            raise DataError(
                f"`y` has one class or value in its {len(labels)} sample(s). It must vary."
            )
        categories, numbers = self._kinds(table, is_frame=arrays.is_frame(X))
        label = "label"
        while label in map(str.lower, table.column_names):
            label += "_y"
        table = table.append_column(label, pa.array(labels))
        table = table.take(np.arange(len(table)).repeat(math.ceil(_LEAST_ROWS / len(table))))
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data.parquet")
            config = Path(folder, "config.yaml")
            parquet.write_table(table, data)
            text = starter_config(
                data,
                label,
                classes=classes,
                categories=categories,
                numbers=numbers,
                folder=folder,
                na_values=[""],  # A frame has its own blanks, so text such as "NA" is a value.
            )
            config.write_text(text, encoding="utf-8")
            overrides = self._overrides()
            if names:
                # Given the names, `init` would choose an order of its own for them.
                named = pa.array(names).take(table[label])
                parquet.write_table(table.drop_columns(label).append_column(label, named), data)
                listed = json.dumps(names, ensure_ascii=False)
                overrides.append(f"model.head.label_vocabulary={listed}")
            experiment = from_config(config, overrides)
            experiment.run()
            self.config_ = rewritten(text, experiment, folder)
        self.model_ = experiment.estimator
        return self

    def _table(self, X: Any, *, reset: bool) -> pa.Table:
        """Returns `X` with the names that its fields had in `fit`."""
        if not arrays.is_frame(X):
            # As objects, the numbers of a list stay numbers beside its text.
            mixed = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
            X = check_array(X, dtype=object if mixed else None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        columns = arrays.as_columns(X) if arrays.is_frame(X) else _numbered(X)
        if reset:
            self._keys = list(columns)
        return pa.table(dict(zip(self._keys, map(_as_arrow, columns.values()), strict=True)))

    def _kinds(self, table: pa.Table, *, is_frame: bool) -> tuple[list[str], list[str]]:
        """Returns the categories and the numbers that `init` is not to guess."""
        categories = self._named("categories", self.categories)
        numbers = self._named("numbers", self.numbers)
        for key in table.column_names:
            column = table[key]
            if key in categories or key in numbers:
                continue
            if pa.types.is_dictionary(column.type) or _is_text_of_numbers(column):
                categories.append(key)
            elif not is_frame and column.type in (pa.int64(), pa.float64()):
                numbers.append(key)
        return categories, numbers

    def _named(self, argument: str, given: Sequence[str | int] | None) -> list[str]:
        known: dict[Any, str] = dict(enumerate(self._keys)) | {key: key for key in self._keys}
        listed = [] if given is None else [given] if isinstance(given, str) else list(given)
        for key in listed:
            if key not in known:
                hint = suggest(key, self._keys)
                raise ConfigError(f"`{argument}` names {key!r}, which is not in `X`. {hint}")
        return [known[key] for key in listed]

    def _overrides(self) -> list[str]:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        settings = {"model_dir": None, "data.eval": None, "data.seed": seed, "run.seed": seed}
        for name, key in _SHORTCUTS.items():
            if (value := getattr(self, name)) is not None:
                settings[key] = value
        settings |= self.settings or {}
        return [f"{key}={json.dumps(value, default=_plain)}" for key, value in settings.items()]

    def _predict(self, X: Any, key: str) -> np.ndarray:
        check_is_fitted(self, "model_")
        source = as_input(Dataset(self._table(X, reset=False)))
        # Its batches have one size, so a row's last bits do not depend on how many come with it.
        box = BlackBox.of(self.model_)
        reading = box.read(source)
        blocks = map(reading.prepare, reading.source.blocks(reading.fields))
        return np.concatenate([box.predict(own)[key] for own in blocks], dtype=np.float64)


class Classifier(ClassifierMixin, _Model):
    """Predicts classes from a frame or an array, which may hold text, categories and blanks.

    Args:
        categories: Fields to read as categories, by name or position. A frame's categorical fields
            and its text are so anyway.
        numbers: Fields to read as quantities, even if they look like ids.
        hidden_units: Replaces what `init` chooses, like `dropout`, `learning_rate`, `weight_decay`
            and `batch_size`.
        settings: Any other settings of the config, such as `{"train.max_steps": 1000}`.
        random_state: Decides the initial variables, dropout and the order of the rows.

    Attributes:
        classes_: The distinct labels, in the order of `predict_proba`.
        config_: The text of the config that was trained.
        model_: The trained `Estimator`, which takes the same labels as `fit`.
    """

    def fit(self, X: Any, y: Any) -> Self:
        y = _labels(y, dtype=None)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        return self._fit(X, labels, classes=True, names=_names(self.classes_))

    def predict_proba(self, X: Any) -> np.ndarray:
        probabilities = self._predict(X, "probabilities")
        # In float32 they add up to 1 less exactly than scikit-learn's metrics demand.
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        chosen = self.predict_proba(X).argmax(axis=1)
        return self.classes_[chosen]


class Regressor(RegressorMixin, _Model):
    """Predicts a number. Its arguments, `config_` and `model_` are those of `Classifier`."""

    def fit(self, X: Any, y: Any) -> Self:
        return self._fit(X, _labels(y, dtype=np.float64), classes=False)

    def predict(self, X: Any) -> np.ndarray:
        return self._predict(X, "predictions")[:, 0]


def _plain(value: Any) -> Any:
    """A search hands over NumPy's numbers, which JSON does not know."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _names(classes: np.ndarray) -> list[str]:
    """Returns the classes as a `label_vocabulary`, or nothing if their places must name them."""
    listed = classes.tolist()
    names = [str(int(own) if isinstance(own, float) else own) for own in listed]
    are_plain = all(name and name.isprintable() for name in names)
    return names if are_plain and listed != list(range(len(listed))) else []


def _labels(y: Any, dtype: Any) -> np.ndarray:
    return check_array(column_or_1d(y, warn=True), dtype=dtype, ensure_2d=False, input_name="y")


def _numbered(array: np.ndarray) -> dict[str, np.ndarray]:
    """Names an array's fields as scikit-learn does, and gives all numbers one of two types."""
    if array.dtype.kind in "fiu" and array.dtype != np.uint64:
        array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    return {f"x{i}": column for i, column in enumerate(array.T)}


def _as_arrow(column: Any) -> pa.Array:
    # The categories of pandas may be any objects, such as the intervals that `cut` makes.
    if hasattr(getattr(column, "dtype", None), "ordered"):
        column = column.cat.rename_categories(str)
    try:
        return arrays.to_arrow(column, "a field")
    except DataError as error:
        raise TypeError(f"The `X` argument must be made of strings and numbers. {error}") from None


def _is_text_of_numbers(column: pa.ChunkedArray) -> bool:
    """Other text is left to `init`, which finds the dates and the lists of words among it."""
    if column.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return False
    try:
        column.cast(pa.string()).cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True
