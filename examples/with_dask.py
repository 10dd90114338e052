"""Answer for a large folder or table with several workers.

    python examples/with_dask.py model.onnx INPUT > answers.jsonl

INPUT is a folder of files, or a CSV file with a column named text or path. It needs dask and
distributed, but no torch. On a real cluster, every worker must see the model and the files.
"""

import argparse
import csv
import itertools
import json
from collections import deque
from pathlib import Path

from distributed import Client, LocalCluster, get_worker

from fewshot import runtime

CHUNK_SIZE = 256


def list_items(source):
    """Yield the paths in a folder, or the texts or paths in a table."""
    if source.is_dir():
        yield from (str(path) for path in sorted(source.rglob("[!.]*")) if path.is_file())
        return
    with source.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            yield str(source.parent / row["path"]) if "path" in row else row["text"]


def answer_chunk(model_path, items):
    """Run on a worker, which loads the model for its first chunk and then keeps it."""
    worker = get_worker()
    if not hasattr(worker, "fewshot_model"):
        worker.fewshot_model = runtime.load(model_path)
    records = []
    for item, answer in zip(items, worker.fewshot_model.answers(items), strict=True):
        hidden = ("path", "text", "nearest_example", "heatmap")
        details = {name: value for name, value in vars(answer).items() if name not in hidden}
        records.append({"input": item, **details, "error": answer.error and str(answer.error)})
    return records


def answer_all(client, model_path, items, chunk_size):
    """Yield the answers in order. Only a few chunks are in memory at a time."""
    pending = deque()
    max_pending = 2 * len(client.nthreads())
    while chunk := list(itertools.islice(items, chunk_size)):
        pending.append(client.submit(answer_chunk, model_path, chunk, pure=False))
        if len(pending) >= max_pending:
            yield from pending.popleft().result()
    for future in pending:
        yield from future.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a file from fewshot export")
    parser.add_argument("input", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--chunk-size", type=int, default=CHUNK_SIZE)
    arguments = parser.parse_args()
    cluster = LocalCluster(
        n_workers=arguments.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client:
        items = list_items(arguments.input.resolve())
        for record in answer_all(client, arguments.model.resolve(), items, arguments.chunk_size):
            print(json.dumps(record))
