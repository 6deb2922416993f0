"""The shapes of requests and answers are those of TensorFlow Serving's REST API."""

import asyncio
import base64
import contextlib
import gzip
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import httpx
import jax.monitoring
import jax.numpy as jnp
import numpy as np
import pytest
from starlette.testclient import TestClient

import estimators as es
from estimators import feature_column as fc
from estimators.export.predictor import Predictor
from estimators.serving import create_app
from estimators.serving.protocol import parse
from estimators.serving.server import listen
from estimators.serving.watcher import Watcher
from tests.export.samples import assert_same, predictions

URL = "/v1/models/toy"
COLUMNS = [
    fc.numeric_column("x"),
    fc.numeric_column("pair", 2, default_value=0.5),
    fc.categorical_column_with_vocabulary_list("word", ["a", "b"], num_oov_buckets=1),
    fc.categorical_column_with_identity("id", 3),
]
ROWS = {"x": [1, -0.5], "pair": [[1, 2], None], "word": [["a", "b"], ["é"]], "id": [2, None]}
INSTANCES = [dict(zip(ROWS, row, strict=True)) for row in zip(*ROWS.values(), strict=True)]
GOOD = INSTANCES[0]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "toy"
    model = es.LinearClassifier(COLUMNS, label_vocabulary=["no", "yes"])
    model.train((ROWS, ["no", "yes"]), steps=5).export(path)
    return model, create_app(path, max_batch_size=16, max_request_bytes=200_000)


@pytest.fixture(scope="module")
def client(toy):
    return TestClient(toy[1])


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two versions of a regressor of `x`, and what each says for 1."""
    folder = tmp_path_factory.mktemp("versions")
    model, answers = es.LinearRegressor(COLUMNS[:1], model_dir=folder / "model"), []
    for _ in range(2):
        model.train(({"x": [1.0]}, [5.0]), steps=2).export(folder)
        answers.append(pytest.approx(next(model.predict({"x": [1.0]}))["predictions"][0]))
    return folder, answers


def regress(client, url=URL):
    response = client.post(f"{url}:regress", json={"examples": [{"x": 1}]})
    return response.raise_for_status().json()["results"][0]


def test_row_and_column_form_give_the_models_predictions(toy, client):
    rows = client.post(f"{URL}:predict", json={"instances": INSTANCES}).json()["predictions"]
    columns = client.post(f"{URL}/versions/1:predict", json={"inputs": ROWS}).json()["outputs"]

    assert_same(columns, predictions(toy[0], ROWS))
    assert {key: [row[key] for row in rows] for key in rows[0]} == columns


def test_bytes_come_as_base64_and_defaults_may_be_left_out(toy, client):
    instance = {"x": -0.5, "word": {"b64": base64.b64encode(b"b").decode()}, "id": 1, "spare": {}}

    found = client.post(f"{URL}:predict", json={"instances": [instance]}).json()

    expected = predictions(toy[0], {"x": [-0.5], "word": ["b"], "id": [1]})["logits"]
    np.testing.assert_allclose(found["predictions"][0]["logits"], expected[0], rtol=1e-5)


def test_classify_and_regress_take_examples_and_a_context(toy, client):
    body = {"context": {"x": 2}, "examples": [{"word": ["a", "b"]}, {"id": 1}]}
    rows = {"x": [2, 2], "word": [["a", "b"], []], "id": [None, 1]}
    expected = predictions(toy[0], rows)["probabilities"]

    classified = client.post(f"{URL}:classify", json=body).json()
    regressed = client.post(f"{URL}:regress", json=body | {"signature_name": "regression"}).json()

    pairs = [[["no", pytest.approx(no)], ["yes", pytest.approx(yes)]] for no, yes in expected]
    assert classified == {"results": pairs}
    assert regressed == {"results": pytest.approx(expected[:, 1])}


@pytest.mark.parametrize("shared", [["x"], ["pair", "word"], ["x", "pair", "word"], list(ROWS)])
def test_predict_takes_a_context_and_a_choice_of_outputs(toy, client, shared):
    def post(**body):
        return client.post(f"{URL}:predict", json=body | {"context": context}).json()

    context = {key: GOOD[key] for key in shared}
    inputs = {key: values for key, values in ROWS.items() if key not in shared}
    instances = [{key: row[key] for key in inputs} for row in INSTANCES]
    expected = predictions(toy[0], inputs | {key: [GOOD[key]] * 2 for key in shared})

    one = post(instances=instances, output_filter=["logistic"])

    np.testing.assert_allclose(one["predictions"], expected["logistic"], rtol=1e-5)
    if inputs:
        two = post(inputs=inputs, output_filter=["logits", "classes"])
        assert_same(two["outputs"], {key: expected[key] for key in ("logits", "classes")})
    if len(inputs) == 1:
        assert post(instances=ROWS["id"], output_filter=["logistic"]) == one


def test_requests_that_share_a_batch_keep_their_own_contexts(versions):
    servable = Watcher(versions[0], 16).current
    bodies = [
        {"context": {"x": 2.0}, "instances": [{}, {}]},
        {"instances": [3.0, 4.0]},
        {"context": {"x": 5.0}, "instances": [{}]},
        {"instances": [2.0, 2.0, 3.0, 4.0, 5.0]},
    ]
    requests = [parse(json.dumps(body).encode(), "predict", servable.required) for body in bodies]

    *parts, whole = (found["predictions"] for found in servable.answer(requests))

    np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"instances": [GOOD], "context": {"x": 1}}, "instances[0]: 'x' is in 'context' too"),
        ({"inputs": ROWS, "context": {"id": 1}}, "'inputs': 'id' is in 'context' too"),
        ({"instances": [{}], "context": GOOD | {"x": "tall"}}, "context: the feature 'x'"),
        ({"instances": [GOOD], "context": []}, "'context' should be an object"),
        ({"instances": [GOOD], "output_filter": "logits"}, "'output_filter' should be a list"),
        ({"instances": [GOOD], "output_filter": ["logit"]}, "Did you mean 'logits'"),
    ],
)
def test_a_wrong_context_or_choice_of_outputs_gets_status_400(client, body, message):
    response = client.post(f"{URL}:predict", json=body)

    assert response.status_code == 400
    assert message in response.json()["error"]


def test_a_sole_input_and_a_sole_output_go_without_names(versions):
    client, answer = TestClient(create_app(versions[0] / "1", name="toy")), versions[1][0]

    def post(body, method="predict"):
        return client.post(f"{URL}:{method}", content=body)

    assert post('{"instances": [1.0, [1]]}').json() == {"predictions": [[answer], [answer]]}
    assert post('{"inputs": [1.0]}').json() == {"outputs": [[answer]]}
    assert "no signature to classify" in post('{"examples": [{}]}', "classify").json()["error"]


def test_a_number_that_is_not_finite_is_refused_only_where_it_spoils_the_answer(tmp_path):
    tamed, steps = fc.numeric_column("x", normalizer_fn=jnp.tanh), fc.sequence_numeric_column("s")

    def model_fn(features, labels, mode, params):
        y = es.input_layer(features, [tamed]) / es.sequence_input_layer(features, [steps])[0].sum(1)
        return es.EstimatorSpec(mode, y.astype(jnp.bfloat16), nn.Dense(1)(y))

    model = es.Estimator(model_fn, feature_columns=[tamed, steps])
    path = model.train(({"x": [1.0], "s": [[1.0, 1.0]]}, [0.0])).export(tmp_path / "toy")
    client = TestClient(create_app(path, max_batch_size=1))

    def post(x, s):
        return client.post(f"{URL}:predict", content=json.dumps({"instances": [{"x": x, "s": s}]}))

    assert post(np.inf, [1, 1]).json() == {"predictions": [[0.5]]}
    assert "'s' is not finite" in post(1, [1e39, -1e39]).json()["error"]
    assert post(0, [0]).text == '{"predictions":[[NaN]]}'  # The model's own doing.


def test_status_and_metadata(client):
    ok = {"error_code": "OK", "error_message": ""}
    status = {"model_version_status": [{"version": "1", "state": "AVAILABLE", "status": ok}]}
    assert client.get(URL).json() == client.get(f"{URL}/versions/1").json() == status

    metadata = client.get(f"{URL}/metadata").json()
    signatures = metadata["metadata"]["signature_def"]["signature_def"]
    assert metadata["model_spec"] == {"name": "toy", "signature_name": "", "version": "1"}
    assert signatures["classification"]["method_name"] == "tensorflow/serving/classify"
    assert signatures["classification"]["outputs"]["classes"]["dtype"] == "DT_STRING"
    inputs = signatures["serving_default"]["inputs"]
    assert [inputs[key]["dtype"] for key in ROWS] == [*["DT_FLOAT"] * 2, "DT_STRING", "DT_INT64"]
    assert [dim["size"] for dim in inputs["pair"]["tensor_shape"]["dim"]] == ["-1", "2"]


@pytest.mark.parametrize(
    ("method", "body", "words"),
    [
        ("predict", "{", "not JSON"),
        ("predict", "[" * 9999, "not JSON"),
        ("predict", [], "should be an object"),
        ("predict", {"instances": [GOOD], "inputs": ROWS}, "either 'instances' or 'inputs'"),
        ("predict", {"instances": []}, "no examples"),
        ("predict", {"instances": [GOOD, 3]}, "instances[1] should be an object"),
        ("predict", {"instances": [{"x": 1, "id": 1, "wrod": "a"}]}, "no feature 'word'"),
        ("predict", {"instances": [GOOD, GOOD | {"x": "ten"}]}, "instances[1]: the feature 'x'"),
        ("predict", {"instances": [GOOD | {"x": None}]}, "'x' is missing"),
        ("predict", {"instances": [GOOD | {"x": {"a": 1}}]}, "'x'"),
        ("predict", {"instances": [GOOD, GOOD | {"x": 1e39}]}, "instances[1]: the number 'x'"),
        ("predict", {"instances": [GOOD | {"x": 10**400}]}, "'x'"),
        ("predict", {"instances": [GOOD | {"x": "-1e39"}]}, "'x'"),
        ("predict", {"inputs": ROWS | {"pair": [None, [1, np.nan]]}}, "'pair' is not finite"),
        ("classify", {"examples": [GOOD | {"x": -np.inf}]}, "'x' is not finite"),
        ("predict", {"instances": [GOOD | {"pair": [1, 2, 3]}]}, "'pair' has 3 numbers"),
        ("predict", {"instances": [GOOD | {"id": 3}]}, "'id' is 3"),
        ("predict", {"instances": [GOOD | {"id": 10**30}]}, "'id'"),
        ("predict", {"instances": [GOOD | {"id": 1.5}]}, "'id'"),
        ("predict", {"instances": [GOOD | {"word": "\ud800"}]}, "'word'"),
        ("predict", {"instances": [GOOD | {"word": {"b64": "!"}}]}, "'word' is not valid base64"),
        ("predict", {"inputs": ROWS | {"id": [1]}}, "'id' has 1"),
        ("predict", {"inputs": ROWS | {"id": 1}}, "inputs['id'] should be a list"),
        ("predict", {"inputs": ROWS, "signature_name": "predikt"}, "Did you mean 'predict'"),
        ("classify", {"instances": [GOOD]}, "needs 'examples'"),
        ("classify", {"examples": [GOOD], "context": {"x": 1}}, "'x' is in 'context' too"),
        ("regress", {"examples": [GOOD], "signature_name": "predict"}, "signature_name"),
        ("explain", {}, "no method 'explain'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_request_gets_400_and_the_reason(client, method, body, words):
    content = body if isinstance(body, str) else json.dumps(body)

    response = client.post(f"{URL}:{method}", content=content)

    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert words in response.json()["error"]


def test_other_errors_have_the_same_shape(client):
    absent = client.post("/v1/models/half:predict", json={"instances": INSTANCES})
    assert absent.status_code == 404
    assert absent.json() == {"error": "Servable not found for request: Latest(half)"}
    for status, response in [
        (404, client.get(f"{URL}/versions/2")),
        (404, client.get(f"{URL}/versions/2/metadata")),
        (404, client.get("/")),
        (400, client.get(f"{URL}/labels/stable")),
        (400, client.get(f"{URL}/labels/stable/metadata")),
        (400, client.post(f"{URL}/labels/stable:predict", json={"instances": INSTANCES})),
        (405, client.delete(URL)),
        (405, client.get(f"{URL}:predict")),
        (413, client.post(f"{URL}:predict", content=b" " * 200_001)),
        (413, client.post(f"{URL}:predict", content=iter([b" " * 150_000] * 2))),
    ]:
        assert (response.status_code, list(response.json())) == (status, ["error"])


def test_a_request_may_exceed_the_batch_size(client):
    found = client.post(f"{URL}:predict", json={"instances": INSTANCES * 800}).json()
    alone = client.post(f"{URL}:predict", json={"instances": INSTANCES}).json()

    logits = [[row["logits"] for row in own["predictions"]] for own in (found, alone)]
    np.testing.assert_allclose(logits[0], logits[1] * 800, rtol=1e-5)


def post_together(app, instances):
    async def post():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            posts = (client.post(f"{URL}:predict", json={"instances": [i]}) for i in instances)
            return await asyncio.gather(*posts)

    return asyncio.run(post())


def test_concurrent_requests_share_steps_that_are_already_compiled(toy, monkeypatch):
    instances = [GOOD | {"x": i, "id": [0, 1] if i > 30 else 1} for i in range(37)]
    rows = {key: [instance[key] for instance in instances] for key in ROWS}
    expected, sizes, events, run = predictions(toy[0], rows)["logits"], [], [], Predictor.__call__

    def counted(self, encoded):
        sizes.append(len(encoded["numbers"]))
        return run(self, encoded)

    def record(event, *_, **__):
        events.append(event)

    monkeypatch.setattr(Predictor, "__call__", counted)
    jax.monitoring.register_event_duration_secs_listener(record)
    answers = post_together(toy[1], instances)
    jax.monitoring.unregister_event_duration_listener(record)

    found = [answer.json()["predictions"][0]["logits"] for answer in answers]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    assert (sum(sizes), max(sizes)) == (37, 16)
    assert not [event for event in events if "compile" in event]


def test_each_request_gets_what_it_would_alone(toy, client):
    odd = [{"id": 3}, {"x": "ten"}, {"word": 7}, {"x": "2.5"}, {"x": True}, {"word": None}]
    odd.insert(0, {"x": 1e39})
    instances = [GOOD | change for own in odd for change in ({}, own)]

    together = post_together(toy[1], instances)

    alone = [client.post(f"{URL}:predict", json={"instances": [i]}) for i in instances]
    assert [answer.status_code for answer in together] == [200, 400] * 4 + [200] * 6
    for found, expected in zip(together, alone, strict=True):
        if found.is_success:
            assert_same(found.json()["predictions"][0], expected.json()["predictions"][0])
        else:
            assert found.json() == expected.json()


def test_text_is_read_as_the_training_file_was(tmp_path):
    (tmp_path / "train.csv").write_text("genres,y\na|b,0\n?,1\nb,5\n")
    data = es.Dataset(tmp_path / "train.csv", "y", separators={"genres": "|"})
    model = es.LinearRegressor([fc.categorical_column_with_hash_bucket("genres", 2)]).train(data)
    client = TestClient(create_app(model.export(tmp_path / "toy"), max_batch_size=1))

    found = client.post(f"{URL}:predict", json={"inputs": [["a|b"], "?", "b"]}).json()

    np.testing.assert_allclose(found["outputs"], predictions(model, data)["predictions"], 1e-5)


def test_a_new_version_takes_over_with_no_failed_request(versions, tmp_path):
    (source, (old, new)), swapped = versions, threading.Event()
    shutil.copytree(source / "1", tmp_path / "1")

    def ask(client):
        answers = [regress(client)]
        while answers[-1] != new and not swapped.wait(0.005):
            answers.append(regress(client))
        return answers

    app = create_app(tmp_path, name="toy", max_batch_size=4, poll_seconds=0.01)
    with TestClient(app) as client, ThreadPoolExecutor(3) as pool:
        assert regress(client) == old
        asking = [pool.submit(ask, client) for _ in range(3)]
        shutil.copytree(source / "2", tmp_path / "2")
        try:
            seen = [future.result(120) for future in asking]
        finally:
            swapped.set()

        assert all(answers == [old] * (len(answers) - 1) + [new] for answers in seen)
        assert regress(client, f"{URL}/versions/2") == new


def test_a_damaged_version_is_passed_over_until_it_is_mended(versions, tmp_path):
    shutil.copytree(versions[0] / "1", tmp_path / "1")
    part = next(shutil.copytree(versions[0] / "2", tmp_path / "2").glob("weights/data-*/0/*"))
    sound = part.read_bytes()
    part.write_bytes(sound[:-1])
    status = TestClient(create_app(tmp_path, name="toy", max_batch_size=1)).get(URL).json()
    watcher = Watcher(tmp_path, 1)

    def refreshed():
        watcher.refresh()
        return watcher.current.number, list(watcher.problems)

    states = [(own["version"], own["state"]) for own in status["model_version_status"]]
    assert states == [("1", "AVAILABLE"), ("2", "END")]
    assert refreshed() == (1, [2])
    part.write_bytes(sound)
    (tmp_path / "3").mkdir()
    assert refreshed() == (2, [3])
    shutil.rmtree(tmp_path / "2")
    assert refreshed() == (1, [3])


def test_a_version_that_is_replaced_under_its_number_is_loaded_again(versions, tmp_path):
    def answer():
        watcher.refresh()
        request = parse(b'{"instances": [1]}', "predict", watcher.current.required)
        return watcher.current.answer([request])[0]["predictions"][0, 0]

    for source, name in [(versions[0], "{}"), (versions[0] / "model", "step-{}")]:
        first, second = (source / name.format(n * (1 + ("step" in name))) for n in (1, 2))
        shutil.copytree(first, served := tmp_path / source.name / first.name)
        watcher = Watcher(served.parent, 1)
        loaded = watcher.current
        assert (answer(), watcher.current) == (versions[1][0], loaded)
        shutil.rmtree(served)
        assert answer() == versions[1][0]
        shutil.copytree(second, served)
        assert answer() == versions[1][1]


def test_a_model_folder_is_served_from_its_last_sound_checkpoint(versions, tmp_path):
    folder = shutil.copytree(versions[0] / "model", tmp_path / "toy")
    for part in folder.glob("step-4/data-*/*/*"):
        part.write_bytes(part.read_bytes()[:1])

    client = TestClient(create_app(folder, max_batch_size=1))

    assert regress(client, f"{URL}/versions/2") == versions[1][0]


def test_requests_share_no_step_if_the_model_looks_across_examples(tmp_path):
    def model_fn(features, labels, mode, params):
        x = features["x"]
        return es.EstimatorSpec(mode, {"total": x * 0 + x.sum()}, loss=nn.Dense(1)(x) ** 2)

    model = es.Estimator(model_fn, feature_columns=COLUMNS[:1]).train(({"x": [1.0]}, [0]))
    app = create_app(model.export(tmp_path), name="toy")

    answers = [answer.json()["predictions"] for answer in post_together(app, range(9))]
    three = TestClient(app).post(f"{URL}:predict", json={"instances": [1, 2, 4]}).json()

    assert answers == [[[i]] for i in range(9)]
    assert three["predictions"] == [[7]] * 3


def test_gzip_and_unpadded_base64_read_as_the_plain_request(client):
    def post(body, coding="gzip"):
        return client.post(f"{URL}:predict", content=body, headers={"Content-Encoding": coding})

    def body(word):
        return json.dumps({"instances": [GOOD | {"word": word}]}).encode()

    plain, packed = post(body("a"), "identity").json(), gzip.compress(body("a"))

    assert post(packed).json() == post(gzip.compress(body({"b64": "YQ"}))).json() == plain
    assert post(gzip.compress(b" " * 10**7)).status_code == 413
    assert [post(bad).status_code for bad in (packed[:-9], packed[:12] * 9, b"{}")] == [400] * 3
    assert post(packed, "br").status_code == 415


def test_no_url_gets_status_500(toy):
    client = TestClient(toy[1], raise_server_exceptions=False, follow_redirects=False)
    parts = [
        "9" * 5000,
        "-1",
        "1",
        "01",
        "\u00b2",
        "%ff",
        "%00",
        "%0a",
        "%2F",
        "[",
        ":",
        "..",
        "a:b",
        "",
    ]
    starts = ["/", "/v1/models/", f"{URL}/", f"{URL}:", f"{URL}/versions/", f"{URL}/labels/"]
    ends = ["", "/", ":predict", "/metadata"]
    for url in (start + part + end for start in starts for part in parts for end in ends):
        for method, host in (("GET", "["), ("POST", "localhost")):
            answer = client.request(method, f"http://testserver{url}", headers={"Host": host})
            assert answer.status_code < 500, (method, url[:80])


def test_a_field_that_the_model_does_not_know_is_logged_once_and_counted(versions, caplog):
    client = TestClient(create_app(versions[0], name="toy", max_batch_size=1))
    client.post(f"{URL}:predict", json={"instances": [{"x": 1, "X": 2}] * 2})
    client.post(f"{URL}:predict", json={"inputs": {"x": [1], "X": [2], 'a"\n': [0]}})
    client.post(f"{URL}:regress", json={"examples": [{"x": 1}], "context": {"X": 2}})
    client.post(f"{URL}:predict", json={"instances": [{"b64": "MQ=="}]})

    def counts():
        lines = client.get("/monitoring/prometheus/metrics").text.splitlines()
        return [line for line in lines if line.startswith(name)]

    name = "estimators_unknown_field_requests_total"
    assert counts() == [name + '{field="X"} 3.0', name + r'{field="a\"\\n"} 1.0']
    assert caplog.text.count("field 'X', which the model does not use. Did you mean 'x'?") == 1
    client.post(
        f"{URL}:regress", json={"examples": [dict.fromkeys(["x", *map(str, range(999))], 1)]}
    )
    assert len(counts()) == 101


def test_the_server_warns_of_words_that_are_all_unknown(toy, tmp_path):
    client = TestClient(create_app(toy[0].export(tmp_path), name="toy", max_batch_size=1))

    with pytest.warns(UserWarning, match="'word' is out of vocabulary in all of the first 2,000"):
        client.post(f"{URL}:predict", json={"instances": [GOOD | {"word": "A"}] * 2000})


def test_mistakes_at_the_start_are_explained(tmp_path):
    with pytest.raises(es.CheckpointError, match="holds no model that can be served"):
        create_app(tmp_path / "absent")
    with listen("127.0.0.1", 0) as taken, pytest.raises(es.ConfigError, match="Cannot listen"):
        listen(*taken.getsockname())


def test_the_command_serves_a_model_folder_on_loopback_and_stops_despite_a_stalled_client(versions):
    folder, (_, newest) = versions
    arguments = ["serve", folder / "model", "--port=0", "--max-batch-size=1"]
    command = [sys.executable, "-c", "from estimators.cli import main; main()", *arguments]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.send_signal, signal.SIGTERM)
        url = next(line for line in server.stderr if line.startswith("Serving at")).split()[-1]

        assert url.startswith("http://127.0.0.1:")
        client = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        address = ("127.0.0.1", urllib.parse.urlsplit(url).port)
        stalled = stack.enter_context(socket.create_connection(address))
        stalled.send(
            b"POST /v1/models/model:predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
        )
        assert regress(client, f"{url}/versions/4") == newest

        server.terminate()
        assert server.wait(60) == -signal.SIGTERM
        assert "Traceback" not in server.stderr.read()
