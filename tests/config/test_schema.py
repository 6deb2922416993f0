import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import estimators as es
from estimators.config.experiment import schema
from tests.config.test_fuzz import SEED_CONFIG

ROOT = Path(__file__).parents[2]
PUBLISHED = json.loads((ROOT / "docs" / "config.schema.json").read_text())


def problems(text):
    validator = jsonschema.Draft7Validator(PUBLISHED)
    return [error.message for error in validator.iter_errors(YAML(typ="safe").load(text))]


def test_the_published_schema_is_current():
    """Mend with `estimators schema > docs/config.schema.json`."""

    def ours(document):
        # The arguments of optax and JAX change with their versions.
        definitions = {
            name: None if ".optax." in name or name.startswith("initializer.") else described
            for name, described in document["definitions"].items()
        }
        return document | {"definitions": definitions}

    jsonschema.Draft7Validator.check_schema(PUBLISHED)
    assert ours(PUBLISHED) == ours(schema())


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_each_shipped_config_is_valid_and_loads(path):
    assert problems(path.read_text(encoding="utf-8")) == []
    assert es.from_config(path).estimator.feature_columns


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("hidden_units", "hiden_units"), ("dimension: 2", "dimension: x"), ("Adam", "Adma")],
)
def test_the_schema_finds_a_mistake(right, wrong):
    assert problems(SEED_CONFIG) == []
    assert problems(SEED_CONFIG.replace(right, wrong))
