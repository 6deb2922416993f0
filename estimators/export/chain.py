"""Opens a version of an export, following its deltas back to the last full version.

Every version has `export.json`. A full version also has two checkpoints: `weights`, whose metadata
is the declaration and all that was learned, and `graphs`, whose arrays are serialized graphs. A
delta has the checkpoint `delta` in place of `weights`, and has `graphs` only if those changed.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from estimators.checkpoint import Checkpoint, LazyArray, open_checkpoint, row_blocks
from estimators.checkpoint.base import unreadable
from estimators.errors import CheckpointError, newer_format
from estimators.export import patches
from estimators.export.patches import Patch, Patched
from estimators.export.versions import DELTA, DELTA_FORMAT_VERSION, GRAPHS, MANIFEST, WEIGHTS
from estimators.files import AnyPath, RemoteError

WHOLE, IDS, ROWS = "whole/", "ids/", "rows/"
"""How the names of a delta's arrays begin. It holds a variable whole, as a patch, or not at all."""


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    """All that a version stands for. Its arrays have not been read.

    Attributes:
        manifest: Its `export.json`. There, `id` tells it from any other version with its number,
            and a delta's `base` has the `number` and the `id` of the version that it changes.
        links: The checkpoints that were opened for it, oldest first.
    """

    folder: AnyPath
    manifest: Mapping[str, Any]
    declaration: dict[str, Any]
    variables: Mapping[str, Patched]
    graphs: Checkpoint
    links: tuple[Checkpoint, ...]

    def weights(self) -> Checkpoint:
        """Returns the checkpoint `weights` as a full version would have it."""
        arrays = {name: own.reader() for name, own in self.variables.items()}
        step = int(arrays["global_step"][...])
        return Checkpoint(arrays, self.declaration, step, self.folder / WEIGHTS)

    def verify_replaced_arrays(self) -> None:
        """Reads what later links replaced, so that damage anywhere in the chain is refused."""
        used: list[LazyArray] = [*self.graphs.arrays.values()]
        for own in self.variables.values():
            used += [own.base, *(array for patch in own.patches for array in patch)]
        identities = set(map(id, used))
        for array in (array for link in self.links for array in link.arrays.values()):
            for block in () if id(array) in identities else row_blocks(array):
                array[block]


def open_version(folder: AnyPath, known: Version | None = None) -> Version:
    """Opens a version. If its chain passes through `known`, the links up to that are not opened."""
    deltas = []
    manifest = _read_manifest(folder)
    version = None
    while version is None and "base" in manifest:
        deltas.append((folder, manifest))
        if known and known.manifest.get("id") == manifest["base"]["id"]:
            version = dataclasses.replace(known, links=())
        else:
            folder, manifest = _base_of(folder, manifest["base"])
    version = version or _open_full(folder, manifest)
    for folder, manifest in reversed(deltas):
        version = _apply_delta(version, folder, manifest)
    return version


def _open_full(folder: AnyPath, manifest: Mapping[str, Any]) -> Version:
    weights = open_checkpoint(folder / WEIGHTS)
    graphs = open_checkpoint(folder / GRAPHS)
    variables = {name: Patched(array.shape, array) for name, array in weights.arrays.items()}
    return Version(folder, manifest, weights.metadata, variables, graphs, (weights, graphs))


def _apply_delta(base: Version, folder: AnyPath, manifest: Mapping[str, Any]) -> Version:
    delta = open_checkpoint(folder / DELTA)
    variables = {}
    for name, shape in delta.metadata["shapes"].items():
        if WHOLE + name in delta.arrays:
            variables[name] = Patched(tuple(shape), delta.arrays[WHOLE + name])
        elif IDS + name in delta.arrays:
            old = base.variables[name]
            patch = Patch(delta.arrays[IDS + name], delta.arrays[ROWS + name])
            variables[name] = Patched(tuple(shape), old.base, (*old.patches, patch))
        else:
            variables[name] = base.variables[name]
    declaration = patches.apply_json(base.declaration, delta.metadata["declaration"])
    graphs = base.graphs
    links = (*base.links, delta)
    if delta.metadata["has_graphs"]:
        graphs = open_checkpoint(folder / GRAPHS)
        links += (graphs,)
    return Version(folder, manifest, declaration, variables, graphs, links)


def _base_of(folder: AnyPath, base: Mapping[str, Any]) -> tuple[AnyPath, dict[str, Any]]:
    """Returns the folder and the manifest of the version that a delta changes."""
    found = folder.absolute().parent / str(base["number"])
    if not (found / MANIFEST).is_file():
        problem = "is missing"
    elif (manifest := _read_manifest(found)).get("id") != base["id"]:
        problem = "has been replaced by another export"
    elif "base" in manifest and manifest["base"]["number"] >= base["number"]:
        problem = "does not follow an earlier version"
    else:
        return found, manifest
    raise CheckpointError(
        f"{folder} is a delta on version {base['number']}, which {problem}. Restore {found} from "
        "a copy, or export the model again without `delta`."
    )


def _read_manifest(folder: AnyPath) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format_version"] <= DELTA_FORMAT_VERSION:
            manifest["jax"] = str(manifest["jax"])
            if manifest["format_version"] == DELTA_FORMAT_VERSION:
                base = manifest["base"]
                manifest["base"] = {"number": int(base["number"]), "id": base["id"]}
            return manifest
    except RemoteError as error:
        raise unreadable(file, error) from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{file} is damaged ({error!r}). Export the model again.") from error
    raise newer_format(folder, manifest["format_version"], DELTA_FORMAT_VERSION)
