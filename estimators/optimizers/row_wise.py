"""Decides, from an optimizer's jaxpr, which tables it can update row by row.

A sparse step runs the optimizer on a buffer of the batch's rows, padded with zeros. That is right
when those rows come out as they would from a step on the whole table. Trial steps cannot show it
(`lamb` passes them during a warm-up), so the update is traced twice: once to follow the rows
through it, and once with fewer rows, to see that the same formula comes out.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError, EstimatorsError
from estimators.jax_internals import warn_of_change
from estimators.optimizers.checks import as_transformation
from estimators.optimizers.dataflow import MIXES, Dataflow, Rows, Value
from estimators.optimizers.delay import delayed_tables
from estimators.optimizers.gradients import LossScaled
from estimators.optimizers.trees import LeafLocation, locate_leaves

Shapes = Mapping[str, jax.ShapeDtypeStruct]

# Their arithmetic is row by row, but they also move a row at steps whose batch does not name it.
_DEFERRING = {
    "ApplyEvery": "`apply_every` moves rows of earlier batches",
    "Ema": "`ema` moves rows of earlier batches",
    "MultiSteps": "`MultiSteps` moves rows of earlier batches",
    "SAM": "`sam` moves rows of earlier batches",
    "ScheduleFree": "a schedule-free optimizer averages every row at every step",
}
# These are known to move a row at once, which spares their users a trial run.
_IMMEDIATE = {"Ftrl", "ProximalAdagrad", "RowwiseAdagrad", "Trace"}
_IMMEDIATE |= {"ScaleByAdam", "ScaleByRms", "ScaleByRss"}
_DELAYED = "it moves a row only at a later step than the row's gradient"
_SIZE = "its update depends on the number or position of rows, or adds noise"


class Analysis(NamedTuple):
    """What an optimizer does to the variables.

    Attributes:
        dense: The tables that cannot be updated row by row, each with the reason.
        untouched: The variables whose update is their gradient, perhaps clipped but not scaled.
            That is gradient ascent, and what `optax.masked` does to the leaves that it skips.
    """

    dense: dict[str, str]
    untouched: list[str]


def analyze(
    optimizer: optax.GradientTransformation, shapes: Shapes, tables: Collection[str]
) -> Analysis:
    """Finds what an optimizer does to variables of these shapes, of which some are `tables`.

    Pass the optimizer that `assemble` takes. What `assemble` adds makes no table dense, and its
    scaling would hide untouched variables.

    Raises:
        ConfigError: If the optimizer cannot run on gradients, variables and the loss alone.

    Example:
        >>> shapes = {"table": jax.ShapeDtypeStruct((100, 8), jnp.float32)}
        >>> analyze(optax.adam(0.1), shapes, ["table"])
        Analysis(dense={}, untouched=[])
        >>> analyze(optax.lamb(0.1), shapes, ["table"]).dense
        {'table': 'its update needs a statistic of the whole table'}
    """
    try:
        update = _Update(optimizer, shapes, tables)
    except EstimatorsError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(_explain(error, shapes)) from error
    try:
        outputs, dense = update.follow(update.jaxpr)
    except Exception as error:
        warn_of_change("JAX", f"every table gets dense updates ({error!r})")
        return Analysis(dict.fromkeys(tables, "its update could not be analyzed"), [])
    for place in update.places:
        if place.variable in tables and place.owner in _DEFERRING:
            dense[str(place.variable)] = _DEFERRING[place.owner]
    while sized := update.size_dependent(outputs, set(tables) - dense.keys()):
        dense |= dict.fromkeys(sized, _SIZE)
    unknown = {place.variable for place in update.places if place.owner not in _IMMEDIATE}
    if doubtful := {name for name in tables if name in unknown} - dense.keys():
        dense |= _delayed(update, doubtful)
    raw = [
        name for name, out in zip(update.names, outputs, strict=False) if out.gradient_of == name
    ]
    return Analysis({name: dense[name] for name in tables if name in dense}, raw)


def _delayed(update: "_Update", tables: Collection[str]) -> dict[str, str]:
    try:
        return dict.fromkeys(delayed_tables(update.tx, update.variables, tables), _DELAYED)
    except Exception:
        return dict.fromkeys(tables, "its update could not be tried on a small table")


def signatures(
    optimizer: optax.GradientTransformation, shapes: Shapes, tables: Collection[str]
) -> dict[str, Hashable]:
    """Returns a value for each of `tables`, which `analyze` has found to run sparse.

    Tables with equal values can be put end to end and given to the optimizer as one of them: their
    slots start alike, their rows move by the same formula, and any statistic sums over all of them.

    >>> shapes = dict.fromkeys("ab", jax.ShapeDtypeStruct((100, 8), jnp.float32))
    >>> clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    >>> by_table = optax.novograd(0.1)
    >>> [len(set(signatures(tx, shapes, shapes).values())) for tx in (clipped, by_table)]
    [1, 2]
    """
    if not tables:
        return {}
    update = _Update(optimizer, shapes, tables)
    roles = update.roles()
    owners = [*update.names, *(place.variable for place in update.places)]
    flow = Dataflow()
    count = len(update.names)
    inputs = update.inputs(roles)
    outputs = flow.run(update.jaxpr, inputs)
    start = jax.make_jaxpr(update.tx.init)(update.variables)
    starts = [*outputs[:count], *flow.run(start, inputs[len(roles) : -1])]
    return {
        table: (
            tuple(
                (role, output.formula, first.formula)
                for owner, role, output, first in zip(owners, roles, outputs, starts, strict=True)
                if owner == table
            ),
            tuple(
                tuple(sorted(formula for owner, formula in terms if owner == table))
                for terms in flow.statistics
            ),
        )
        for table in tables
    }


class _Update:
    """An optimizer's update, as a function from gradients, state and variables to flat outputs."""

    def __init__(self, tx: Any, shapes: Shapes, tables: Collection[str]) -> None:
        self.tx = as_transformation(tx.inner if isinstance(tx, LossScaled) else tx)
        self.names = sorted(shapes)
        self.variables = {n: jax.ShapeDtypeStruct(s.shape, s.dtype) for n, s in shapes.items()}
        self.state = jax.eval_shape(self.tx.init, self.variables)
        self.places = locate_leaves(self.state, self.names)
        # An output is a variable's update or a leaf of the state; an input likewise, or a variable.
        self.leaves = jax.tree.leaves((self.variables, self.state))
        places = [LeafLocation(name) for name in self.names] + self.places
        self.tables = [
            place.variable
            if place.variable in tables and leaf.shape[:1] == shapes[str(place.variable)].shape[:1]
            else None
            for place, leaf in zip(places, self.leaves, strict=True)
        ]
        self.jaxpr = self.trace({})

    def follow(self, jaxpr: Any) -> tuple[list[Value], dict[str, str]]:
        """Returns what is known of the outputs, and why some tables cannot go row by row."""
        flow = Dataflow()
        inputs = self.inputs(range(len(self.leaves)))
        outputs = flow.run(jaxpr, inputs)
        wanted = [value.rows for value in inputs[: len(self.leaves)]]
        for output, row in zip(outputs, wanted, strict=True):
            if output.rows not in (None, row):
                flow.reasons |= {r.table: MIXES for r in (output.rows, row) if r is not None}
        return outputs, flow.reasons

    def roles(self) -> list[Hashable]:
        """Returns a key for each leaf. The same slot of two tables of one width has one key."""
        paths = [path for path, _ in jax.tree.leaves_with_path((self.variables, self.state))]
        return [
            (path[:-1], leaf.shape[1:], leaf.dtype)
            if table and path[-1] == jax.tree_util.DictKey(table)
            else path
            for path, table, leaf in zip(paths, self.tables, self.leaves, strict=True)
        ]

    def inputs(self, roles: Iterable[Hashable]) -> list[Value]:
        """Returns the gradients, state, variables and loss, given a name for each leaf."""
        rows = [None if table is None else Rows(table, 0) for table in self.tables]
        leaves = [Value(hash(("leaf", role)), own) for role, own in zip(roles, rows, strict=True)]
        gradients = [
            Value(hash(("gradient", v.formula)), v.rows, 0.0 if v.rows else None, gradient_of=name)
            for name, v in zip(self.names, leaves, strict=False)
        ]
        count = len(self.names)
        return [*gradients, *leaves[count:], *leaves[:count], Value(hash("loss"))]

    def size_dependent(self, outputs: list[Value], tables: set[str]) -> set[str]:
        """Returns those of `tables` whose number of rows may matter to `outputs`."""
        if not tables:
            return set()
        rows = {name: 3 if self.variables[name].shape[0] == 2 else 2 for name in tables}
        try:
            resized, reasons = self.follow(self.trace(rows))
        except Exception:  # Whatever fails on two rows would fail on a batch's.
            return tables
        compared = zip(self.tables, outputs, resized, strict=True)
        changed = {table for table, a, b in compared if a.formula != b.formula}
        return tables & (changed | reasons.keys()) or (tables if changed else set())

    def trace(self, rows: Mapping[str, int]) -> Any:
        """Returns the jaxpr of the update, when some tables have another number of `rows`."""
        leaves = [
            leaf.update(shape=(rows[table], *leaf.shape[1:])) if table and table in rows else leaf
            for table, leaf in zip(self.tables, self.leaves, strict=True)
        ]
        structure = jax.tree.structure((self.variables, self.state))
        variables, state = jax.tree.unflatten(structure, leaves)

        def update(gradients: Any, state: Any, variables: Any, loss: jax.Array) -> Any:
            return self.tx.update(
                gradients, state, variables, value=loss, take_multiplier=lambda name: 1.0
            )

        loss = jax.ShapeDtypeStruct((), jnp.float32)
        jaxpr = jax.make_jaxpr(update)(variables, state, variables, loss)
        if [out.shape for out in jaxpr.out_avals] != [leaf.shape for leaf in leaves]:
            raise ValueError("its updates or its new state have other shapes than it was given")
        return jaxpr


def _explain(error: Exception, variables: Collection[str]) -> str:
    if needed := re.search(r"value_fn|grad_fn|obj_fn", str(error)):
        return (
            f"The optimizer needs `{needed[0]}`, to evaluate the loss again (a line search does), "
            "but a step gives it only gradients, variables and the loss. Choose another "
            "optimizer, or turn the search off, as in `optax.lbfgs(0.1, linesearch=None)`."
        )
    if "unexpected keyword argument" in str(error):
        return (
            f"A part of the optimizer refuses extra arguments ({error}). Give its `update` "
            "`**extra_args`, as `optax.GradientTransformationExtraArgs` requires."
        )
    if re.search(r"(?s)pytree structure error.*'dict'|[Dd]ict key mismatch", str(error)):
        return (
            "A dict in the optimizer, such as a mask or the labels of an `optax.partition`, must "
            f"have a key for each trainable variable and no other: {sorted(variables)}. A frozen "
            "table (`trainable=False`, or a multiplier of 0) is not among them, so take it out. Or "
            "pass a function that makes the dict from the variables, or use `table_optimizers`."
        )
    return (
        f"The optimizer cannot update a flat dict of the trainable variables ({error}). "
        "`optax.lookahead` and per-example gradients are not supported."
    )
