"""Serve an exported model over HTTP: python examples/serve.py model.onnx

It needs fastapi and uvicorn, but no torch. A model of texts answers a JSON list of strings, and any
other model answers the content of one file:

    curl --json '["Where is my card?"]' http://127.0.0.1:8000/texts
    curl --data-binary @photo.jpg 'http://127.0.0.1:8000/file?reject=true'

The server has no login, so it listens only on this computer.
"""

import argparse
from typing import Annotated

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, TypeAdapter, ValidationError

from fewshot import runtime

MAX_BYTES = 20_000_000
MAX_TEXTS = 256
MAX_CHARACTERS = 10_000
Text = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]
TEXTS = TypeAdapter(Annotated[list[Text], Field(max_length=MAX_TEXTS)])


async def read_body(request):
    """Stop at the limit, whatever length the client has announced."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise HTTPException(413, f"a request may have {MAX_BYTES:,} bytes")
    return bytes(body)


def to_record(answer):
    if answer.error is not None:
        raise HTTPException(422, str(answer.error))
    hidden = ("path", "text", "error", "nearest_example", "heatmap")
    return {name: value for name, value in vars(answer).items() if name not in hidden}


def make_app(path):
    model = runtime.load(path)  # Several threads may use it at once.
    app = FastAPI()

    def answer(items, reject):
        options = {"reject": True} if reject else {}
        try:
            return [to_record(each) for each in model.answers(items, **options)]
        except (TypeError, ValueError) as error:
            raise HTTPException(400, str(error)) from None

    @app.post("/texts")
    async def answer_texts(request: Request, reject: bool = False):
        if model.media != "texts":  # Such a model would take a string for the path of a file.
            raise HTTPException(400, f"this model reads {model.media}; send one to /file")
        try:
            texts = TEXTS.validate_json(await read_body(request))
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise HTTPException(422, f"send a JSON list of texts ({problem})") from None
        return await run_in_threadpool(answer, texts, reject)

    @app.post("/file")
    async def answer_file(request: Request, reject: bool = False):
        if model.media == "texts":
            raise HTTPException(400, "this model reads texts; send a JSON list to /texts")
        body = await read_body(request)
        if not body or request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(400, "send the file itself as the body, as curl --data-binary does")
        (record,) = await run_in_threadpool(answer, [body], reject)
        return record

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a file from fewshot export")
    parser.add_argument("--port", type=int, default=8000, help="the default is 8000")
    arguments = parser.parse_args()
    try:
        app = make_app(arguments.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    uvicorn.run(app, host="127.0.0.1", port=arguments.port)
