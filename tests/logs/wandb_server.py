"""A stand-in for W&B's server, on loopback. The client is the real one; the answers are our guess at the server's."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from tests.reporting.offline_wandb import inspected, private_wandb

PROJECT, SWEEP = "desk", "sweep1"
_VIEWER = {"id": "1", "entity": "team", "username": "me", "name": "me", "email": "", "admin": False, "flags": "{}"}
_VIEWER |= {"deletedAt": None, "teams": {"edges": []}, "apiKeys": {"edges": []}}


@dataclass
class ServedRun:
    history: list[dict]
    state: str = "finished"
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    files: Path | None = None
    sweep: str | None = None

    @property
    def rows(self):
        return [{"_step": index} | row for index, row in enumerate(self.history)]


def stored_on_server(folder):
    """What a sync of an offline run would leave there, as W&B's own command reads the file."""
    records = inspected(folder)
    run = ServedRun([_nested(r["history"]["item"]) for r in records if r["type"] == "history"], files=folder / "files")
    for kind, values in (("config", run.config), ("summary", run.summary)):
        values.update(item for r in records if r["type"] == kind for item in r[kind].get("update", {}).items())
    return run


def _nested(row):
    """The file has `table.path`, and the server a `table` with a `path`."""
    tables = [key.removesuffix("._type") for key in row if key.endswith("._type")]
    parts = {
        name: {k.removeprefix(f"{name}."): v for k, v in row.items() if k.startswith(f"{name}.")} for name in tables
    }
    return {key: value for key, value in row.items() if key.partition(".")[0] not in tables} | parts


@contextmanager
def serving(folder, runs):
    """`runs` are those of team/desk, by id. The server keeps its `queries`, and answers with its `status` those that
    contain its `refused`, or its files if that is "GET".
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.runs, server.queries, server.rows_sent, server.status = runs, [], 0, 200
        server.refused = ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with private_wandb(folder / "client", WANDB_BASE_URL=server.url, WANDB_API_KEY="0" * 40):
                yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.refused == "GET":
            return self._send(self.server.status, b"")
        _, name, path = unquote(self.path).split("/", 2)
        self._send(200, (self.server.runs[name].files / path).read_bytes())

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/graphql":
            return self._send(200, b"{}")
        request = json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)
        self.server.queries.append(request["query"])
        if self.server.status != 200 and self.server.refused in request["query"]:
            return self._send(self.server.status, b'{"errors": [{"message": "refused"}]}')
        self._send(200, json.dumps({"data": self._answer(request["query"], request.get("variables") or {})}).encode())

    def log_message(self, *args):
        pass

    def _send(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _answer(self, query, given):
        if "project(" not in query:
            return {"viewer": _VIEWER, "serverInfo": {"features": []}}
        if PROJECT not in given.values():
            return {"project": None}
        if re.search(r"\bruns\(", query):
            in_sweep = SWEEP in str(given.get("filters"))
            names = [name for name, run in self.server.runs.items() if run.sweep or not in_sweep]
            return {"project": {"runCount": len(names), "readOnly": False, "runs": _page(map(self._run, names))}}
        if "sweep(" in query:
            sweep = {"__typename": "Sweep", "id": "s", "name": SWEEP, "method": "grid", "state": "FINISHED"}
            sweep |= {"config": "{}", "createdAt": "2026-01-01T00:00:00", "runCount": 0}
            sweep |= dict.fromkeys(["displayName", "description", "bestLoss", "updatedAt", "runCountExpected"])
            return {"project": {"sweep": sweep if SWEEP in given.values() else None}}
        name = given.get("name") or given.get("run") or given.get("runName")
        return {
            "project": {
                "internalId": "1",
                "run": self._of_run(name, query, given) if name in self.server.runs else None,
            }
        }

    def _of_run(self, name, query, given):
        run = self.server.runs[name]
        if "parquetHistory" in query:  # With no exported files, all of the history is "live".
            return {"parquetHistory": {"parquetUrls": [], "liveData": [{"_step": row["_step"]} for row in run.rows]}}
        if re.search(r"\bhistory\(", query):
            rows = [row for row in run.rows if given["minStep"] <= row["_step"] < given["maxStep"]]
            self.server.rows_sent += len(rows)
            return {"history": [json.dumps(row) for row in rows]}
        if "fileCount" in query:
            there = [path for path in given["fileNames"] if run.files and (run.files / path).is_file()]
            return {"fileCount": len(there), "files": _page(self._file(name, path) for path in there)}
        return self._run(name)

    def _file(self, name, path):
        url, size = f"{self.server.url}/{name}/{path}", (self.server.runs[name].files / path).stat().st_size
        return {"id": path, "name": path, "url": url, "directUrl": url, "sizeBytes": size}

    def _run(self, name):
        run = self.server.runs[name]
        described = {"id": name, "projectId": "1", "name": name, "displayName": name, "tags": [], "state": run.state}
        described |= dict.fromkeys(["sweepName", "group", "jobType", "description", "notes"])
        return described | {
            "user": {"name": "me", "username": "me"},
            "config": json.dumps({key: {"value": value} for key, value in run.config.items()}),
            "summaryMetrics": json.dumps(run.summary),
            "systemMetrics": "{}",
            "historyLineCount": len(run.history),
            "historyKeys": {"lastStep": run.rows[-1]["_step"] if run.history else -1, "keys": {}},
        }


def _page(nodes):
    edges = [{"node": node, "cursor": str(index)} for index, node in enumerate(nodes)]
    return {"edges": edges, "pageInfo": {"endCursor": str(len(edges)), "hasNextPage": False}}
