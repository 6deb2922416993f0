"""Keeps a model's state in memory, and decides when to make, restore and save it."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from estimators.checkpoint import Checkpoint, LazyArray, Store, WarmStartSource
from estimators.data import Cache, Input, Pass, Position
from estimators.distributed import hosts
from estimators.encoding import learning
from estimators.encoding.batch import Layout
from estimators.encoding.packer import Packer
from estimators.errors import CheckpointError, ConfigError
from estimators.feeding import reading
from estimators.feeding.feed import Control, Feed
from estimators.feeding.reading import Reading
from estimators.heads import ModeKeys
from estimators.step import state_arrays
from estimators.step.model import Model
from estimators.step.recipe import Recipe
from estimators.step.run_config import RunConfig
from estimators.step.state import TrainState
from estimators.step.steps import Steps
from estimators.tables import devices
from estimators.tables.cpu import heap
from estimators.training import compatibility, restoring, warm_start

_MANY_ROWS = 200_000


class Session:
    """Makes the state when it is first needed, from the best source that there is.

    That is the newest checkpoint in `model_dir`, else `origin`, else the warm start, and for
    training alone, else the initializers.

    Attributes:
        origin: A checkpoint to go on from while `model_dir` has none.
        describe: Returns further metadata for each checkpoint: what `load` needs.
        notes: JSON that is saved and restored with the state: the place in the data, how that was
            read, and whatever hooks want to remember.
        best: The arrays that `Run.keep_best` kept, if there is no `model_dir` for them.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: RunConfig,
        model_dir: str | os.PathLike[str] | None = None,
        warm_start_from: WarmStartSource | None = None,
    ) -> None:
        self.recipe, self.config, self._warm_start_from = recipe, config, warm_start_from
        keep = config.keep_checkpoint_max
        self.store = None if model_dir is None else Store(model_dir, keep, hosts.team())
        self.origin: Checkpoint | None = None
        self.describe: Callable[[Recipe], dict[str, Any]] = lambda recipe: {}
        self.notes: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self.steps = Steps(self._model({}), config)
        self._state: TrainState | None = None
        self._opened: Checkpoint | None = None
        self._saved_step: int | None = None
        self._training = False
        self._packers: dict[tuple[bool, bool], Packer] = {}
        self._caches: dict[bool, tuple[Any, Cache]] = {}

    @property
    def state(self) -> TrainState:
        assert self._state is not None, "`open` comes first."
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state = state

    def forget(self) -> None:
        """Drops the state, so that the next call starts from the last checkpoint."""
        self._state, self._opened, self._saved_step = None, None, None

    def open(self, mode: ModeKeys, source: Input | None, batches: int | None = None) -> None:
        """Makes sure of a state that serves `mode`. `batches` bounds any learning from `source`."""
        if not self._is_current(mode):
            self.forget()
            restore = functools.partial(self._restore, mode=mode, source=source)
            restored = self.store and self.store.restore(restore)
            if not (restored or (self.origin and restore(self.origin))):
                self._start(mode, source, batches)
        if hosts.count() > 1:
            self._check_others_agree(mode, source)
        if source and source.dataset and mode != ModeKeys.PREDICT:
            trained, training = self.notes.get("dataset", {}), mode == ModeKeys.TRAIN
            compatibility.check_label_mapping(trained, source.dataset.options(), training=training)

    def at(self, checkpoint: Checkpoint) -> "Session":
        """Returns a session over one checkpoint, which reuses the compiled steps if it can."""
        other = Session(self.recipe, self.config)
        other.origin, other.steps = checkpoint, self.steps
        return other

    def change(self, recipe: Recipe) -> None:
        """Changes how the model trains, keeping its variables and the slots that still apply."""
        if self._state is not None and self._opened is None and self.store is None:
            arrays, step = state_arrays.to_arrays(self.steps, self._state), int(self._state.step)
            self.origin = Checkpoint(arrays, self._metadata(), step, Path("(in memory)"))
        self.recipe = recipe
        self.steps = Steps(self._model({}), self.config)
        self._packers.clear()
        self.forget()

    def arrays(self) -> dict[str, LazyArray]:
        """Returns the variables and slots by name, without loading any that are not in memory."""
        if not self._is_current(ModeKeys.PREDICT):
            found = self.store.restore(lambda c: c) if self.store else None
            if found := found or self.origin:
                compatibility.check(self.steps.model, found.metadata, found.path)
                return dict(found.arrays)
            self.open(ModeKeys.PREDICT, None)
        stored = {} if self._opened is None or self.state.slots is not None else self._opened.arrays
        return {**stored, **state_arrays.to_arrays(self.steps, self.state)}

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Holds the model folder as its only writer."""
        if self._training:
            raise CheckpointError("This estimator is already training.")
        with self.store.writing() if self.store else contextlib.nullcontext():
            self._training = True
            try:
                yield
            finally:
                self._training = False
        if self.store:
            heap.trim()

    def save(self) -> None:
        self._opened = None
        if self.store:
            step = int(self.state.step)
            heap.trim()
            self.store.save(step, state_arrays.to_arrays(self.steps, self.state), self._metadata())
            self._saved_step = step

    def explaining_memory(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which a lack of memory is explained by the size of the tables."""
        return devices.explaining_memory(self.steps.tables, lambda: self.steps.describe_size())

    def feed(
        self,
        read: Reading,
        how: Pass,
        starts: Sequence[Position] = (),
        control: Control | None = None,
    ) -> Feed:
        """Returns a feed that goes on in the layout of the last, and so needs no new compile.

        Training goes on from the layout of its last step, whatever was packed ahead of that.
        """
        if how.training:
            stored = self.notes.get("layout")
            packer = self.steps.packer(layout=stored and Layout.from_json(stored))
        else:
            buffers = _repays_row_buffers(read.source)
            last = self._packers.get(key := (read.labelled, buffers))
            packer = self._packers[key] = self.steps.packer(buffers, last.layout if last else None)
        how = dataclasses.replace(how, cache=self._cache(read, how) if read.labelled else None)
        return Feed(read, self.steps, packer, how, starts, control)

    def _cache(self, read: Reading, how: Pass) -> Cache | None:
        """Returns the encoded rows that are kept for the dataset last trained or evaluated on.

        None are kept for a call that reads them once, until another call comes for them.
        """
        if not (dataset := read.given.dataset):
            return None
        key = (dataset, read.fields, read.raw_keys)
        if self._caches.get(how.training, (None,))[0] != key:
            self._caches[how.training] = (key, Cache(dataset.cache_bytes))
            if not how.training or read.source.epochs(how) == 1:
                return None
        return self._caches[how.training][1]

    def _check_others_agree(self, mode: ModeKeys, source: Input | None) -> None:
        if len(self.steps.tables.devices) == 1:
            raise ConfigError("This estimator was made before `join_cluster`. Join first.")
        hosts.require_same(
            {
                "the method that they call": mode.name,
                "the step that they start from": int(self.state.step),
                "their `RunConfig`": repr(self.config.replace(model_dir=None)),
                "their variables": repr(self.steps.structure.shapes),
                "their input": source and source.dataset and source.dataset.fingerprint(),
                "what their columns learned": self.steps.model.learned,
            }
        )

    def _is_current(self, mode: ModeKeys) -> bool:
        if self._state is None or (mode == ModeKeys.TRAIN and self._state.slots is None):
            return False
        if not self.steps.has_surveyed(mode):
            return False
        if self._training and mode != ModeKeys.TRAIN:
            return True
        # Another process may have trained on since.
        saved = self.store.steps() if self.store else []
        return not saved or saved[-1] == self._saved_step

    def _model(self, learned: learning.Learned) -> Model:
        return Model(self.recipe, learned, self.config.precision)

    def _use(self, learned: learning.Learned, mode: ModeKeys, source: Input | None) -> None:
        """Fits the steps to what was learned, and traces the model."""
        if source is not None:
            learned = {**learned, **learning.learn_raw_types(self.recipe.columns, learned, source)}
        if learned != self.steps.model.learned:
            self.steps = Steps(self._model(learned), self.config)
            self._caches.clear()
        self._packers.clear()
        self.steps.model.check_learned()
        if source is not None and not self.steps.has_surveyed(mode):
            read = Reading(self.steps.model, source, self.notes, labelled=mode != ModeKeys.PREDICT)
            self.steps.survey(read.sample(), mode)

    def _start(self, mode: ModeKeys, source: Input | None, batches: int | None) -> None:
        if mode != ModeKeys.TRAIN and self._warm_start_from is None:
            store = self.store
            where = f"{store.model_dir} holds no checkpoint" if store else "it has no `model_dir`"
            raise CheckpointError(
                f"The model has not been trained, and {where}. Call `train` first, or give "
                "`model_dir` or `warm_start_from` a trained model."
            )
        self.notes = {}
        learned = warm_start.inherited(self.recipe, self._warm_start_from)
        if mode == ModeKeys.TRAIN and source is not None:
            learned = reading.learn(self._model(learned), source, batches)
        self._use(learning.learn_all(self.recipe.columns, learned, None), mode, source)
        key = jax.random.key(self.config.seed)
        self._state = warm_start.start(self.steps, key, self._warm_start_from)

    def _restore(self, checkpoint: Checkpoint, mode: ModeKeys, source: Input | None) -> bool:
        if checkpoint.format != "estimators":
            raise CheckpointError(
                f"{checkpoint.path} is TensorFlow's checkpoint. Give it as `warm_start_from`."
            )
        metadata = checkpoint.metadata
        compatibility.check(self.steps.model, metadata, checkpoint.path)
        learned = learning.learn_all(self.recipe.columns, metadata.get("learned", {}), None)
        self.notes = copy.deepcopy(metadata.get("notes", {}))
        self._use(learned, mode, source)
        key, training = jax.random.key(self.config.seed), mode == ModeKeys.TRAIN
        self._state = restoring.restore(self.steps, checkpoint, key, training=training)
        self._opened, self._saved_step = checkpoint, checkpoint.step
        return True

    def _metadata(self) -> dict[str, Any]:
        model = self.steps.model
        return {
            **compatibility.meaning(model),
            "learned": model.learned,
            "notes": copy.deepcopy(self.notes),
            **self.describe(self.recipe),
        }


def _repays_row_buffers(source: Input) -> bool:
    """Row buffers let the CPU kernels run, which is worth a few more compiles on a long input."""
    rows = source.dataset and source.dataset.estimated_rows()
    return jax.default_backend() == "cpu" and (rows or 0) >= _MANY_ROWS
