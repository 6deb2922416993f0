"""If a private interface of JAX or Numba changes, we warn, and give the same answers without it."""

import json
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import estimators as es
from estimators.optimizers import jaxprs
from estimators.tables.initial_rows import InitialRows, NeedsWholeTableError
from tests.training.models import assert_same, classifier, everything, pair
from tests.training.test_transformations import compiled

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The kernels are for a CPU")

PROGRAM = """
import json, sys
import flax.linen, jax, jax.extend.core, numba.core.ccallback
jax.config.update("jax_compilation_cache_dir", sys.argv[2])
exec(sys.argv[1])
from tests.training.models import classifier, pair
print(json.dumps(classifier().train(pair(), steps=3).get_variable_value("user_embedding").tolist()))
"""
CHANGES = {
    "a name in JAX": "del jax.extend.core.Primitive",
    "what JAX gives a lowering rule": (
        "from jax.interpreters import mlir; register = mlir.register_lowering\n"
        "mlir.register_lowering = lambda primitive, rule, **options: register("
        "primitive, lambda context, *a, **k: rule(None, *a, **k), **options)"
    ),
    "a name in Numba": "del numba.core.ccallback.CFunc",
    "a signature in Numba": "numba.core.ccallback.CFunc.compile = lambda self, more: None",
    "XLA's handlers": "jax.ffi.register_ffi_target = None",
}


@on_a_cpu
def test_the_kernels_are_in_use_with_the_installed_versions():
    """Without this test, falling back would hide a change from all the others."""
    program = compiled("host")
    batch = program.encode(*pair())
    state = program.init(jax.random.key(0), batch)

    text = jax.jit(program.train_step).lower(state, batch).as_text()

    assert all(f"estimators_{kernel}" in text for kernel in ("gather", "scatter", "combine"))


@on_a_cpu
@pytest.mark.parametrize("change", CHANGES)
def test_without_the_kernels_training_warns_once_and_ends_the_same(change, pytestconfig):
    command = [sys.executable, "-c", PROGRAM, CHANGES[change], jax.config.jax_compilation_cache_dir]

    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stderr.count("steps on a CPU run in plain JAX") == 1
    expected = classifier().train(pair(), steps=3).get_variable_value("user_embedding")
    np.testing.assert_allclose(json.loads(done.stdout), expected, atol=1e-5)


def test_an_optimizer_that_cannot_be_analyzed_runs_dense(monkeypatch):
    def trained(**options):
        model = classifier(optimizer=optax.adam(0.1), **options)
        return everything(model.train(pair()).train(pair(seed=1)))

    expected = trained(sparse_updates=False)
    monkeypatch.setattr(jaxprs, "interpret", lambda *_: {}["a parameter of a primitive"])

    with pytest.warns(UserWarning, match="every table gets dense updates"):
        assert_same(trained(), expected)


def test_an_initializer_that_cannot_be_analyzed_asks_for_the_whole_table(monkeypatch):
    monkeypatch.delattr("jax.extend.random.threefry2x32_p")

    with pytest.warns(UserWarning, match="initialized whole"), pytest.raises(NeedsWholeTableError):
        InitialRows(jax.nn.initializers.normal(), (100, 4), jax.random.key(0).dtype)


def test_windows_trains_without_the_kernels_and_is_refused_a_model_dir(monkeypatch, tmp_path):
    expected = everything(classifier().train(pair()))
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr("estimators.tables.cpu.dispatch._register", None)

    assert_same(everything(classifier().train(pair())), expected, atol=1e-5)
    with pytest.raises(es.CheckpointError, match="Run under WSL 2"):
        classifier(tmp_path / "model").train(pair())
