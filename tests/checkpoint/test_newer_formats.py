"""Each part of a model that has a format of its own refuses one from a later release."""

import pytest

import estimators as es
from estimators.data import stored_joins
from estimators.feature_column.growing import History
from estimators.retrieval.log import Log


@pytest.mark.parametrize("read", [History.from_json, Log.from_json, stored_joins.from_json])
def test_a_newer_format_asks_for_an_upgrade(read):
    with pytest.raises(es.CheckpointError, match=r"format version 2.*up to version 1\. Upgrade"):
        read({"version": 2, "key": "item"})
