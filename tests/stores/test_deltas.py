import pytest

import estimators as es
from estimators.files import as_path
from estimators.serving.watcher import Watcher
from tests.export.test_deltas import answers, assert_holds, day, predicted, regressor


def test_deltas_go_from_a_model_folder_to_a_server_through_the_store(url, bucket):
    model = regressor(f"{url}/model").train(day(0))
    model.export(f"{url}/exports")
    watcher = Watcher(as_path(f"{url}/exports"), 1)
    features = day(2)[0]

    for seed in (1, 2):
        model.train(day(seed))
        version = es.load(f"{url}/model").export(f"{url}/exports", delta=True)
        watcher.refresh()

    assert version == f"{url}/exports/3"
    assert_holds(version, model)
    assert answers(watcher.current, features) == predicted(model.export("full"), features)
    full, delta = (sum(own["size"] for own in bucket.list(f"exports/{n}").collect()) for n in "13")
    assert delta < full / 100
    bucket.delete([own["path"] for own in bucket.list("exports/2").collect()])
    with pytest.raises(es.CheckpointError, match="delta on version 2, which is missing"):
        es.load(f"{url}/exports")
