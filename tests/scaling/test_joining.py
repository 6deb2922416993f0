"""What `join_cluster` asks of JAX. A mock stands in for that, so that nothing is contacted."""

from unittest import mock

import jax
import pytest

import estimators as es


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    return initialize


def test_an_address_is_bound_as_given_and_turns_detection_off(initialize):
    es.join_cluster("first.example:7000", 4, 2, timeout_secs=20)

    settings = initialize.call_args.kwargs
    assert settings["coordinator_address"] == "first.example:7000"
    assert settings["coordinator_bind_address"] == "first.example:7000"
    assert (settings["num_processes"], settings["process_id"]) == (4, 2)
    assert settings["cluster_detection_method"] == "deactivate"
    assert settings["heartbeat_timeout_seconds"] > 20


def test_with_no_address_jax_reads_the_environment(initialize, monkeypatch):
    monkeypatch.setenv("ESTIMATORS_CLUSTER_TIMEOUT", "500")

    es.join_cluster()

    settings = initialize.call_args.kwargs
    assert not {"coordinator_address", "cluster_detection_method"} & settings.keys()
    assert settings["heartbeat_timeout_seconds"] > 500


def test_an_environment_with_no_cluster_says_what_to_give(initialize):
    initialize.side_effect = ValueError("coordinator_address should be defined.")

    with pytest.raises(es.ConfigError, match="give the coordinator, the number of processes"):
        es.join_cluster()


def test_nothing_is_joined_unless_asked(initialize, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")

    es.BaselineRegressor(config=es.RunConfig(devices="all"))

    initialize.assert_not_called()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"processes": None}, "needs `processes` too"),
        ({"coordinator": None, "process_id": None}, "needs `coordinator` and `process_id` too"),
        ({"coordinator": "first.example"}, "must be `HOST:PORT`"),
        ({"coordinator": "first.example:70000"}, "must be `HOST:PORT`"),
        ({"processes": 0}, "`processes` must be a whole number of at least 1"),
        ({"process_id": 2}, "must be below 2, not 2"),
        ({"timeout_secs": 0}, "`timeout_secs` must be a positive number"),
    ],
)
def test_bad_arguments_are_refused_before_any_connection(initialize, arguments, message):
    good = {"coordinator": "first.example:7000", "processes": 2, "process_id": 0}

    with pytest.raises(es.ConfigError, match=message):
        es.join_cluster(**good | arguments)

    initialize.assert_not_called()
