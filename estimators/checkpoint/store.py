"""A model folder: its checkpoints by step, one writer, and any number of readers."""

import contextlib
import itertools
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any, TypeVar

from estimators.checkpoint import folders
from estimators.checkpoint.arrays import LazyArray
from estimators.checkpoint.base import (
    Checkpoint,
    DamagedCheckpointError,
    VanishedCheckpointError,
    unreadable,
)
from estimators.checkpoint.folders import read_folder
from estimators.checkpoint.tensorflow.bundle import find_prefix, read_bundle
from estimators.checkpoint.writer import CheckpointWriter, ProcessGroup
from estimators.errors import CheckpointError
from estimators.files import AnyPath, as_path, is_file

T = TypeVar("T")

_logger = logging.getLogger(__name__)
_STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
_RESTORE_ATTEMPTS = 100


class Store:
    """The checkpoints of one model.

    Args:
        model_dir: The folder. Nothing is created until `writing`.
        keep: How many checkpoints to keep; all of them if `None` or 0.
        group: The processes that save together. Each makes the same calls in the same order.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        keep: int | None = 5,
        group: ProcessGroup | None = None,
    ) -> None:
        self.model_dir = as_path(model_dir).absolute()
        self._keep = keep
        self._group = group or ProcessGroup()
        self._damaged: dict[int, bytes | None] = {}
        self._barrier_numbers = itertools.count()
        self._background: futures.ThreadPoolExecutor | None = None
        self._saving: futures.Future[None] | None = None

    def steps(self) -> list[int]:
        """Returns the saved steps in increasing order, without those found to be damaged."""
        return [step for step in self._listed() if not self._is_damaged(step)]

    def open(self, step: int) -> Checkpoint:
        """Opens the checkpoint of one step."""
        return read_folder(self._folder(step))

    def restore(self, load: Callable[[Checkpoint], T]) -> T | None:
        """Returns `load` of the newest undamaged checkpoint, or `None` if none is saved.

        A damaged one is reported by a warning. This store's next save renames it.
        """
        for _ in range(_RESTORE_ATTEMPTS):
            with contextlib.suppress(VanishedCheckpointError):
                return self._restore(load)
        return self._restore(load)

    @contextlib.contextmanager
    def writing(self) -> Iterator["Store"]:
        """Makes this the folder's only writer. Leaving waits for the save in flight."""
        with contextlib.ExitStack() as stack:
            if self._group.index == 0:
                stack.enter_context(folders.locked(self.model_dir))
                self._clear_leftovers()
            self._group.barrier(f"checkpoint-{next(self._barrier_numbers)}-locked")
            stack.callback(setattr, self, "_background", None)
            self._background = stack.enter_context(futures.ThreadPoolExecutor(1, "checkpoint"))
            stack.callback(self.wait)
            yield self

    def save(self, step: int, arrays: Mapping[str, LazyArray], metadata: Mapping[str, Any]) -> None:
        """Starts to save a step, and returns once it has read all of `arrays`.

        It first waits for the save before it, and raises that one's error.
        """
        if self._background is None:
            raise CheckpointError("Call `save` inside `with store.writing():`.")
        if step < 0:
            raise CheckpointError(f"Expected a step of 0 or more, got {step}.")
        self.wait()
        name = f"{next(self._barrier_numbers)}-step-{step}"
        staging = self.model_dir / (folders.PARTIAL + name)
        writer = CheckpointWriter(staging, int(step), metadata, self._group)
        writer.start(arrays)
        self._saving = self._background.submit(self._complete, writer, int(step), staging, name)

    def wait(self) -> None:
        """Returns when the save in flight is on the disk, or raises its error."""
        if self._saving is not None:
            futures.wait([self._saving])
            saving, self._saving = self._saving, None
            saving.result()

    def keep_as(self, step: int, name: str) -> None:
        """Copies a step to `model_dir/name`, which is never pruned, replacing what was there."""
        self.wait()
        if self._group.index:
            return
        source, target = self._folder(step), self.model_dir / name
        staging = self.model_dir / (folders.PARTIAL + folders.unique_name())
        lock = contextlib.nullcontext() if self._background else folders.locked(self.model_dir)
        with lock, folders.explaining_errors(target):
            if not source.exists():
                raise CheckpointError(f"{self.model_dir} has no step {step}, only {self.steps()}.")
            contents = folders.read_manifest(source)
            folders.check_replaceable(target)
            try:
                folders.link_chunks(source / contents.data, staging / folders.STAGED_DATA)
                folders.commit(staging, contents, target)
            finally:
                folders.discard(staging)

    def _folder(self, step: int) -> AnyPath:
        return self.model_dir / f"step-{step}"

    def _listed(self) -> list[int]:
        try:
            names = [path.name for path in self.model_dir.iterdir()]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise unreadable(self.model_dir, error) from error
        return sorted(int(match[1]) for match in map(_STEP_FOLDER.fullmatch, names) if match)

    def _is_damaged(self, step: int) -> bool:
        # The manifests are compared, since another writer may have saved that step again.
        return step in self._damaged and (
            self._damaged[step] == folders.manifest_bytes(self._folder(step))
        )

    def _restore(self, load: Callable[[Checkpoint], T]) -> T | None:
        errors: list[DamagedCheckpointError] = []
        for step in reversed(self.steps() or self._listed()):
            if errors:
                warnings.warn(f"{errors[-1]} It is kept; trying step {step}.", stacklevel=3)
            try:
                return load(self.open(step))
            except DamagedCheckpointError as error:
                if not self._folder(step).exists():
                    raise VanishedCheckpointError(str(error)) from error
                self._damaged[step] = folders.manifest_bytes(self._folder(step))
                # The traceback would hold on to whatever `load` had read so far.
                errors.append(error.with_traceback(None))
        if errors:
            raise DamagedCheckpointError(
                f"Every checkpoint in {self.model_dir} is damaged. {errors[0]}"
            )
        return None

    def _clear_leftovers(self) -> None:
        with folders.explaining_errors(self.model_dir):
            for path in self.model_dir.iterdir():
                if path.name.startswith(folders.PARTIAL):
                    folders.discard(path)
                elif is_file(path / folders.MANIFEST):
                    folders.clear_unused_data(path)

    def _complete(self, writer: CheckpointWriter, step: int, staging: AnyPath, name: str) -> None:
        """Ends a save. Every process reaches both barriers even if it fails, so that none hangs."""
        target = self._folder(step)
        is_chief = self._group.index == 0
        before = None
        with folders.explaining_errors(target), contextlib.ExitStack() as stack:
            stack.callback(self._group.barrier, f"checkpoint-{name}-committed")
            if is_chief:
                stack.callback(folders.discard, staging)
            try:
                writer.finish()
                before = None if is_chief else folders.manifest_bytes(target)
            finally:
                self._group.barrier(f"checkpoint-{name}-written")
            if is_chief:
                self._set_aside_damaged()
                writer.commit(target)
                _logger.debug("Saved %s", target)
                self._prune(step)
        if not is_chief and folders.manifest_bytes(target) in (None, before):
            raise CheckpointError(f"{target} was not saved. The log of process 0 says why.")

    def _set_aside_damaged(self) -> None:
        for step in filter(self._is_damaged, self._listed()):
            kept = self.model_dir / f"damaged-step-{step}-{folders.unique_name()}"
            self._folder(step).rename(kept)
            _logger.warning("Moved the damaged checkpoint of step %d to %s", step, kept)

    def _prune(self, saved: int) -> None:
        for step in self.steps()[: -self._keep] if self._keep else []:
            if step != saved:
                folders.remove(self._folder(step))


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a checkpoint, ours or TensorFlow's, and reads none of its tables yet.

    Args:
        path: A model folder, for its newest checkpoint, or the folder of one checkpoint.
            Of TensorFlow's, also a prefix, an `.index` file or a SavedModel.
    """
    try:
        return _open(as_path(path).absolute())
    except OSError as error:
        raise unreadable(as_path(path), error) from error


def _open(path: AnyPath) -> Checkpoint:
    if path.is_dir():
        if (path / folders.MANIFEST).exists():
            return read_folder(path)
        if newest := Store(path).restore(lambda checkpoint: checkpoint):
            return newest
    if prefix := find_prefix(path):
        return read_bundle(prefix)
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise CheckpointError(
        f"{path} {problem}. Expected a model folder, one of its checkpoints, or the folder "
        "or prefix of a TensorFlow checkpoint."
    )


def read_checkpoint(path: str | os.PathLike[str], read: Callable[[Checkpoint], T]) -> T:
    """Returns `read` of a checkpoint. In a model folder, it goes back from one that is damaged."""
    folder = as_path(path)
    is_model_folder = folder.is_dir() and not (folder / folders.MANIFEST).exists()
    found = Store(folder).restore(lambda own: [read(own)]) if is_model_folder else None
    return found[0] if found else read(open_checkpoint(path))
