"""Routes a batch over several devices: sends ids to those that hold their rows, all-to-all.

Each device handles the ids of its own examples. A function that takes `positions` runs on every
device of a mesh, inside `jax.shard_map`. They are that device's own: distinct, in rising order and
padded with `NO_ROW`. Shard `d` holds the positions from `d * shard_rows` on.

Buffers have a fixed size, which follows a device's share of the batch and not the number of
devices. When one shard is asked for more rows than fit, the rest go in further rounds.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from estimators.encoding.batch import NO_ROW, Batch
from estimators.tables.base import Places
from estimators.tables.rows import Distinct, pad_rows, put, take
from estimators.tables.stack import Stack
from estimators.tables.stacked import StackRoute, find_distinct, sum_rows

AXIS = "devices"
REPLICATED, SHARDED = PartitionSpec(), PartitionSpec(AXIS)

# Positions are padded for the case that no id repeats. Where half of them do, one round is enough.
_SHARE_IN_A_ROUND = 0.6

_all_to_all = functools.partial(
    jax.lax.all_to_all, axis_name=AXIS, split_axis=0, concat_axis=0, tiled=True
)


def fetch(shards: Any, positions: jax.Array) -> Any:
    """Returns the rows at `positions` of each array in a tree of shards."""

    def read(state: None, rows: jax.Array, _: None) -> tuple[None, Any]:
        return state, jax.tree.map(lambda shard: take(shard, rows), shards)

    return _exchange(positions, _rows_in(shards), read, None, None)[1]


def store(shards: Any, positions: jax.Array, values: Any, wanted: jax.Array) -> Any:
    """Returns the shards with `values` at the `wanted` positions, which no two devices share."""

    def write(shards: Any, rows: jax.Array, received: Any) -> tuple[Any, None]:
        values, wanted = received
        return _put_all(shards, jnp.where(wanted, rows, -1), values), None

    return _exchange(positions, _rows_in(shards), write, shards, (values, wanted))[0]


def _sum_across_devices(
    positions: jax.Array, shard_rows: int, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds up the values that all devices have for each position.

    The sum goes back to the first device that has the position, which is called its owner. A device
    owns no more rows than its own batch names, however skewed the ids are, so one update of a
    fixed size can cover every row.

    Returns:
        The sums that this device owns, with zeros for the others, and which those are.
    """

    def add(state: None, rows: jax.Array, values: jax.Array) -> tuple[None, Any]:
        distinct = Distinct.among(rows, len(rows))
        owned = distinct.firsts()
        return state, (take(distinct.sum(values), jnp.where(owned, distinct.places(), -1)), owned)

    return _exchange(positions, shard_rows, add, None, values, together=True)[1]


def _broadcast(copies: Any, positions: jax.Array, values: Any, wanted: jax.Array) -> Any:
    """Does what `store` does, for arrays of which every device has a whole copy."""
    size, positions = _capacity(positions), jnp.where(wanted, positions, -1)
    end = jnp.max(jnp.where(wanted, jnp.arange(1, len(positions) + 1), 0))

    def write(number: jax.Array, copies: Any) -> Any:
        places = number * size + jnp.arange(size)
        rows = jnp.where(places < len(positions), take(positions, places), -1)
        sent = rows, jax.tree.map(lambda own: take(own, places), values)
        return _put_all(copies, *jax.lax.all_gather(sent, AXIS, tiled=True))

    return jax.lax.fori_loop(0, -(-jax.lax.pmax(end, AXIS) // size), write, copies)


def _exchange(
    positions: jax.Array,
    shard_rows: int,
    serve: Callable[[Any, jax.Array, Any], tuple[Any, Any]],
    state: Any,
    values: Any,
    *,
    together: bool = False,
) -> tuple[Any, Any]:
    """Sends each position with its values to its shard, in as many rounds as that takes.

    Args:
        serve: Runs on the shard in each round. It takes `state`, the rows that were sent, padded
            with `NO_ROW`, and their values. It returns the next state, and an answer for each row.
        together: Whether a row that several devices send must arrive from all in one round.

    Returns:
        The last state, and the answer for each of `positions`.
    """
    size, shards = _capacity(positions), jax.lax.axis_size(AXIS)
    firsts = jnp.arange(shards + 1, dtype=jnp.int32) * shard_rows
    bounds = jnp.searchsorted(positions, firsts, method="compare_all").astype(jnp.int32)
    ends = bounds[1:, None]

    def any_unsent(starts: jax.Array) -> jax.Array:
        return jax.lax.pmax(jnp.max(ends - starts), AXIS) > 0

    def one_round(carry: Any) -> Any:
        _, starts, state, answers = carry
        places = starts + jnp.arange(size, dtype=jnp.int32)[None]
        due, sent = take(positions, places), places < ends
        if together:
            next_round = jnp.where(starts + size < ends, take(positions, starts + size), NO_ROW)
            sent &= due < jax.lax.pmin(next_round, AXIS)
        rows = jnp.where(sent, due - firsts[:-1, None], NO_ROW).ravel()
        places = jnp.where(sent, places, -1).ravel()
        state, given = serve(
            state, *_all_to_all((rows, jax.tree.map(lambda v: take(v, places), values)))
        )
        starts += sent.sum(axis=1, keepdims=True, dtype=jnp.int32)
        return any_unsent(starts), starts, state, _put_all(answers, places, _all_to_all(given))

    like = jax.eval_shape(serve, state, positions, values)[1]
    first = (True, bounds[:-1, None], state, jax.tree.map(jnp.zeros_like, like))
    return jax.lax.while_loop(lambda carry: carry[0], one_round, first)[2:]


def _capacity(positions: jax.Array) -> int:
    """Returns how many rows a device sends to each other device in a round."""
    return math.ceil(_SHARE_IN_A_ROUND * len(positions) / jax.lax.axis_size(AXIS))


def _rows_in(shards: Any) -> int:
    return len(jax.tree.leaves(shards)[0])


def _put_all(arrays: Any, positions: jax.Array, values: Any) -> Any:
    return jax.tree.map(lambda array, own: put(array, positions, own), arrays, values)


def on_each_device(
    mesh: Mesh, function: Callable[..., Any], arguments: Any = SHARDED, results: Any = SHARDED
) -> Callable[..., Any]:
    """Returns a function that runs `function` on each device's part of its arguments."""
    return jax.shard_map(
        function, mesh=mesh, in_specs=arguments, out_specs=results, check_vma=False
    )


class ShardedRoute(StackRoute):
    """A batch's ids in a stack that is split over the devices.

    Each device's part of a row buffer has the distinct ids of that device's examples. Where several
    have one id, only the first of them, its owner, has its gradient, and writes its row back.
    """

    def __init__(self, mesh: Mesh, stack: Stack, array: Any, batch: Batch, places: Places) -> None:
        super().__init__(stack, array, batch, places)
        self._mesh, self._on_each_device = mesh, functools.partial(on_each_device, mesh)
        self._shard_rows = -(-stack.rows // mesh.size)

    def _pad_for_devices(self, arrays: Sequence[jax.Array], padding: int) -> list[jax.Array]:
        """Pads what the number of devices does not divide, such as an epoch's last batch."""
        return [pad_rows(own, len(own) + -len(own) % self._mesh.size, padding) for own in arrays]

    def _keys(self, positions: jax.Array) -> jax.Array:
        """Returns what to sort and send ids by."""
        return positions

    @functools.cached_property
    def distinct(self) -> Distinct:
        keys = self._pad_for_devices([self._keys(own) for own in self.positions], NO_ROW)
        return self._on_each_device(lambda own: find_distinct(own, self.stack.rows))(keys)

    def look_up(self) -> list[jax.Array]:
        def spread(buffer: jax.Array, distinct: Distinct, shapes: Any) -> list[jax.Array]:
            ends = list(itertools.accumulate(own.size for own in shapes))
            places = jnp.split(distinct.places(), ends[:-1])
            return [take(buffer, p.reshape(s.shape)) for p, s in zip(places, shapes, strict=True)]

        rows = self._on_each_device(spread)(
            self.buffer, self.distinct, self._pad_for_devices(self.positions, 0)
        )
        return [own[: len(positions)] for own, positions in zip(rows, self.positions, strict=True)]

    def sum_by_row(self, gradients: Sequence[jax.Array]) -> jax.Array:
        def add(distinct: Distinct, gradients: Any) -> tuple[jax.Array, jax.Array]:
            return _sum_across_devices(
                distinct.ids, self._shard_rows, sum_rows(distinct, gradients)
            )

        sums, self._owned = self._on_each_device(add)(
            self.distinct, self._pad_for_devices(gradients, 0)
        )
        return sums

    def gather(self, arrays: Any) -> Any:
        return self._on_each_device(fetch)(arrays, self.distinct.ids)

    def scatter(self, arrays: Any, buffers: Any) -> Any:
        return self._on_each_device(store)(arrays, self.distinct.ids, buffers, self._owned)


class ReplicatedRoute(ShardedRoute):
    """A batch's ids in a stack of which every device has a copy.

    Gradients are summed on the device that would hold their row if the stack were sharded.
    """

    def _keys(self, positions: jax.Array) -> jax.Array:
        return _transposed(positions, self._mesh.size, self._shard_rows)

    @property
    def _positions(self) -> jax.Array:
        return _transposed(self.distinct.ids, self._shard_rows, self._mesh.size)

    def look_up(self) -> list[jax.Array]:
        return StackRoute.look_up(self)

    def gather(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: take(array, self._positions), arrays)

    def scatter(self, arrays: Any, buffers: Any) -> Any:
        write = self._on_each_device(
            _broadcast, (REPLICATED, SHARDED, SHARDED, SHARDED), REPLICATED
        )
        return write(arrays, self._positions, buffers, self._owned)


def _transposed(places: jax.Array, columns: int, rows: int) -> jax.Array:
    """Returns where places in a flat matrix of that shape lie in its transpose."""
    return jnp.where(places == NO_ROW, NO_ROW, places % columns * rows + places // columns)
