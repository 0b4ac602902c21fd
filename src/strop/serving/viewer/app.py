"""The viewer's web application: the static page, and the JSON routes that it reads. These are no public API."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import pydantic_core
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from strop.algorithms.presets import SUPERVISED_PRESETS
from strop.episodes.episode import Episode
from strop.errors import InputError, RunError
from strop.runs import episodes
from strop.runs.episodes import Split
from strop.runs.folder import RunFolder
from strop.serving.viewer.index import Index
from strop.serving.viewer.query import select
from strop.serving.viewer.shown import shown_episode

_REFRESH_S = 1.0
_GIVE_WAY_S = 0.1
"""The indexer's pause after each file while a request is open. It holds the GIL, for which that would often wait."""
_HEADERS = {
    # Even if a model's text were ever taken for markup, it could run nothing and fetch nothing.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class _Run:
    """One run folder that is shown, with the index of its episodes."""

    def __init__(self, path: Path, name: str) -> None:
        self.folder = RunFolder(path)
        self.name = name
        self._recipe = self.folder.info()["recipe"]
        self._ungraded = _ungraded_splits(self._recipe)
        self.index = Index(path, self._ungraded)
        self._tokenizer: Any = None

    def summary(self) -> dict[str, Any]:
        """Return what the page polls for. It loads the run's data again whenever the `stamp` changes."""
        metrics = self.folder.path / "metrics.jsonl"
        return {
            "name": self.name,
            "model": Path(self._recipe["model"]["path"]).name,
            "full_reward": self._recipe["eval"]["pass_reward"],
            "split": "eval" if self.folder.is_evaluation else "train",
            "files_left": self.index.files_left,
            "problems": list(self.index.problems.values()),
            "stamp": f"{self.index.changes} {metrics.exists() and metrics.stat().st_mtime_ns}",
        }

    def episodes(self, split: Split, step: int, rows: Sequence[int]) -> list[Episode]:
        try:
            stored = episodes.read(episodes.files_of(self.folder.path, split)[step], rows)
            return [replace(episode, reward=None) if split in self._ungraded else episode for episode in stored]
        except LookupError:
            raise HTTPException(404, "There is no such episode. A resumed run may have set it aside.") from None

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return each token's text, or its id without a tokenizer. A character that spans tokens goes to the last."""
        path = self.folder.path
        if not self._tokenizer:
            files = [*path.glob("tokenizer.json"), *path.glob("checkpoints/step-*/model/tokenizer.json")]
            if not files:
                return [f"{id} " for id in ids]
            self._tokenizer = Tokenizer.from_file(str(files[0]))
        stream = DecodeStream(skip_special_tokens=False)
        try:
            return [stream.step(self._tokenizer, id) or "" for id in ids]
        except Exception:  # a decoder that changes earlier text fails, and tokenizers has no class for that error
            return [self._tokenizer.decode([id], skip_special_tokens=False) for id in ids]


def _ungraded_splits(recipe: dict[str, Any]) -> set[Split]:
    """Return the splits whose episodes no reward has graded."""
    if not recipe["reward"]:
        return {"train", "eval"}
    return {"train"} if recipe["algorithm"]["use"] in SUPERVISED_PRESETS else set()


class Viewer:
    """The FastAPI application of `strop view`. A thread for each run keeps its index up to date, until `close`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        names = [path.resolve().name for path in paths]
        self.names = [name if names.count(name) == 1 else str(path) for name, path in zip(names, paths, strict=True)]
        self._runs = [_Run(path, name) for path, name in zip(paths, self.names, strict=True)]
        self._closed = threading.Event()
        self._open_requests = 0
        self.app = app = FastAPI(openapi_url=None)
        app.get("/api/runs")(lambda: _json([run.summary() for run in self._runs]))
        app.get("/api/{run}/metrics")(self._metrics)
        app.get("/api/{run}/episodes")(self._table)
        app.get("/api/{run}/episode")(self._episode)
        app.get("/api/{run}/group")(self._group)
        app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
        app.middleware("http")(self._count_and_add_headers)
        for error in (InputError, RunError):
            app.exception_handler(error)(lambda request, error: JSONResponse({"detail": str(error)}, 400))
        for run in self._runs:  # so that the first page has the latest step
            next(run.index.refresh(), None)
        self._threads = [threading.Thread(target=self._follow, args=(run.index,), daemon=True) for run in self._runs]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Stop following the runs."""
        self._closed.set()
        for thread in self._threads:
            thread.join()

    async def _count_and_add_headers(self, request: Request, call_next: Any) -> Any:
        self._open_requests += 1
        try:
            response = await call_next(request)
        finally:
            self._open_requests -= 1
        response.headers.update(_HEADERS)
        return response

    def _follow(self, index: Index) -> None:
        while not self._closed.is_set():
            for _ in index.refresh():
                if self._closed.wait(_GIVE_WAY_S if self._open_requests else 0):
                    return
            self._closed.wait(_REFRESH_S)

    def _run(self, number: int) -> _Run:
        if not 0 <= number < len(self._runs):
            raise HTTPException(404, "There is no such run.")
        return self._runs[number]

    def _metrics(self, run: int) -> Response:
        return _json(self._run(run).folder.metrics())

    def _table(
        self,
        run: int,
        q: Annotated[str, Query(max_length=1000)] = "",
        sort: str = "-step",
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        limit: Annotated[int, Query(ge=0, le=5000)] = 50,
    ) -> Response:
        index = self._run(run).index
        files_left = index.files_left  # read first, so that a 0 means that the snapshot is complete
        snapshot = index.snapshot()
        numbers = select(snapshot, q, sort)
        rows = snapshot.table.take(numbers[offset : offset + limit]).drop_columns(["tools", "parts"])
        return _json({"total": len(numbers), "files_left": files_left, "rows": rows.to_pylist()})

    def _episode(self, run: int, split: Split, step: int, row: Annotated[int, Query(ge=0, lt=2**31)]) -> Response:
        viewed = self._run(run)
        [episode] = viewed.episodes(split, step, [row])
        shown = shown_episode(episode)
        for segment in shown["segments"]:
            segment["pieces"] = viewed.pieces(segment["ids"])
        return _json(shown)

    def _group(self, run: int, split: Split, step: int, group: int) -> Response:
        viewed = self._run(run)
        snapshot = viewed.index.snapshot()
        numbers = select(snapshot, f"split={split} step={step} group={group}", "-reward")
        rows = snapshot.table.take(numbers).to_pylist()
        if not rows:
            raise HTTPException(404, "There is no such group, or its step has not been read yet.")
        stored = viewed.episodes(split, step, [row["row"] for row in rows])
        return _json([shown_episode(episode) | {"row": row["row"]} for row, episode in zip(rows, stored, strict=True)])


def _json(value: Any) -> Response:
    return Response(pydantic_core.to_json(value, inf_nan_mode="null"), media_type="application/json")
