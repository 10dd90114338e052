"""The examples that serve an export, on loopback."""

import json
import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
import uvicorn
from helpers import ROOT, need_onnx_export, python, tiny_text_model

import fewshot
from fewshot.export import to_onnx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*can only place a threshold")]
COLORS = {"cat": (200, 0, 0), "fox": (0, 0, 200)}


@pytest.fixture
def photo_model(photos, pixel_encoder, tmp_path):
    need_onnx_export()
    model = fewshot.fit(photos("examples", COLORS), encoder=pixel_encoder)
    to_onnx(model, tmp_path / "m.onnx")
    return model


@contextmanager
def serving(path):
    """Yield a function that posts a body, and returns the status and the JSON of the reply."""
    app = runpy.run_path(ROOT / "examples/serve.py")["make_app"](path)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()

        def post(route, body, headers=()):
            with closing(HTTPConnection(*listener.getsockname(), timeout=30)) as connection:
                connection.request("POST", route, body, dict(headers))
                reply = connection.getresponse()
                return reply.status, json.load(reply)

        try:
            yield post
        finally:
            server.should_exit = True
            thread.join()


def test_eight_clients_get_the_answers_of_one_and_bad_uploads_a_clear_reply(
    photo_model, photos, tmp_path
):
    files = sorted(photos("new", COLORS).glob("*/*"))
    bodies = [file.read_bytes() for file in files]
    with serving(tmp_path / "m.onnx") as post:
        alone = [post("/file", body) for body in bodies]
        assert [reply["label"] for _, reply in alone] == photo_model.predict(files)
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda body: post("/file", body), bodies * 5)) == alone * 5
        for route, body, status, words in [
            ("/file", bodies[0][:100], 422, "cannot read the image"),
            ("/file", b"", 400, "--data-binary"),
            ("/file", bytes(20_000_001), 413, "20,000,000 bytes"),
            ("/texts", json.dumps([str(files[0])]), 400, "this model reads images"),
        ]:
            reply = post(route, body)
            assert reply[0] == status and words in reply[1]["detail"]
        _, reply = post("/file", bodies[0], {"Content-Type": "multipart/form-data; boundary=x"})
        assert "--data-binary" in reply["detail"]


def test_the_server_names_a_missing_model_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["serve.py", "missing.onnx"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples/serve.py"), run_name="__main__")
    assert "there is no file at missing.onnx" in capsys.readouterr().err


def test_the_server_and_dask_answer_texts(tmp_path):
    need_onnx_export()
    model = fewshot.fit(["card a", "loan b"], ["x", "y"], encoder=tiny_text_model(tmp_path))
    to_onnx(model, tmp_path / "m.onnx")
    texts = ["my card", "a loan", "loan, loan"]
    with serving(tmp_path / "m.onnx") as post:
        _, replies = post("/texts", json.dumps(texts))
        assert [reply["label"] for reply in replies] == model.predict(texts)
        for body in ("{", '"one"', json.dumps(["a"] * 257), json.dumps(["a" * 10_001])):
            assert post("/texts", body)[0] == 422
        assert post("/texts?reject=true", '["a"]')[0] == 400

    (tmp_path / "new.csv").write_text("\n".join(["text", *(f'"{text}"' for text in texts)]))
    out = python(ROOT / "examples/with_dask.py", tmp_path / "m.onnx", tmp_path / "new.csv")
    assert [json.loads(line)["label"] for line in out.splitlines()] == model.predict(texts)


def test_dask_agrees_with_predict_on_a_folder(photo_model, photos, tmp_path):
    new = photos("new", COLORS, n=7)
    out = python(ROOT / "examples/with_dask.py", tmp_path / "m.onnx", new, "--chunk-size=2")
    assert [json.loads(line)["label"] for line in out.splitlines()] == photo_model.predict(new)
