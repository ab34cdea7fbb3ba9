"""A local server with as much of the hub's interface as `datasets` streams from. It can drop connections."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "someone/notes"


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.commits, self.requests = f"http://127.0.0.1:{self.server_port}", {}, []
        self.drops = lambda file, start: False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, files):
        self.head = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    def handle_error(self, *_):
        """Clients hang up too."""


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        found = re.fullmatch(rf"(?:/api)?/datasets/{NAME}(?:/([\w-]+)/(\w+)/?(.*))?", path)
        kind, revision, name = found.groups() if found else (None, "none", None)
        self.commit = hub.head if revision in (None, "main") else revision
        if (files := hub.commits.get(self.commit)) is None:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        entries = [{"type": "file", "path": key, "size": len(files[key]), "oid": "0" * 40} for key in files]
        if kind in (None, "revision"):
            return self.json(
                {"id": NAME, "sha": self.commit, "siblings": [{"rfilename": key} for key in files]}
            )
        if kind == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            wanted = (json.loads if body.startswith("{") else parse_qs)(body)["paths"]
            return self.json([entry for entry in entries if entry["path"] in wanted])
        if kind == "tree" and not name:
            return self.json(entries)
        if kind == "resolve" and name in files:
            return self.file(name, files[name])
        return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = answer

    def json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def file(self, name, data):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        part = data[int(first) : int(last or len(data)) + 1]
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "Accept-Ranges": "bytes"}
        if "Range" in self.headers:
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        is_dropped = self.command == "GET" and self.server.drops(name, int(first))
        self.send(
            206 if "Range" in self.headers else 200, part, headers, len(part) // 2 if is_dropped else None
        )

    def send(self, status, body, headers, stop=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": self.commit}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:stop])

    def log_message(self, *_):
        pass
