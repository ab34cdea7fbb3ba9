"""The hub's routes for uploading and downloading a model, over Git LFS."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from blt.formats.card import split_card

TOKEN = "hf_not_a_real_token"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private = None  # It holds one repository, once that is made.
        self.files, self.objects, self.received = {}, {}, []
        self.most_objects = None  # Uploads fail beyond so many.
        self.lock = threading.Lock()

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with hub.lock:
            status, content, headers = self.route(hub, path, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "X-Repo-Commit": hub.commit, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, hub, path, body):
        if path.startswith("/objects/"):
            if len(hub.objects) == hub.most_objects:
                return 400, {"error": "The line went dead."}, {}
            hub.objects[hashlib.sha256(body).hexdigest()] = body
            hub.received.append(path)
            return 200, {}, {}
        if self.headers.get("authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}, {"X-Error-Code": "RepoNotFound"}
        if path == "/api/repos/create":
            status, asked = 200 if hub.private is None else 409, json.loads(body)
            if status == 200:
                hub.private = asked.get("visibility") == "private" or asked.get("private", False)
            return status, {"url": f"{hub.url}/{asked['organization']}/{asked['name']}"}, {}
        if "/resolve/" in path:
            if (name := path.split("/", 5)[-1]) not in hub.files:
                return 404, {}, {"X-Error-Code": "EntryNotFound"}
            return 200, hub.files[name], {"ETag": hashlib.sha1(hub.files[name]).hexdigest()}
        return 200, self.of_the_repository(hub, path, body), {}

    def of_the_repository(self, hub, path, body):
        if "/preupload/" in path:
            modes = {True: "lfs", False: "regular"}
            files = [each["path"] for each in json.loads(body)["files"]]
            return {
                "files": [
                    {"path": each, "uploadMode": modes[each.endswith(".safetensors")], "shouldIgnore": False}
                    for each in files
                ]
            }
        if path.endswith("/objects/batch"):
            asked = json.loads(body)["objects"]
            missing = {
                each["oid"]: {"actions": {"upload": {"href": f"{hub.url}/objects/{each['oid']}"}}}
                for each in asked
                if each["oid"] not in hub.objects
            }
            return {"objects": [each | missing.get(each["oid"], {}) for each in asked]}
        if "/commit/" in path:
            for key, value in ((each["key"], each["value"]) for each in map(json.loads, body.splitlines())):
                if key == "deletedFile":
                    del hub.files[value["path"]]
                elif key != "header":
                    hub.files[value["path"]] = (
                        hub.objects[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                    )
            return {"commitUrl": f"{hub.url}/me/model/commit/{hub.commit}", "commitOid": hub.commit}
        if "/tree/" in path:
            return [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in hub.files.items()
            ]
        siblings = [{"rfilename": name} for name in hub.files]
        card = {"cardData": split_card(hub.files["README.md"].decode())[0]} if hub.files else {}
        return card | {"id": "me/model", "sha": hub.commit, "private": hub.private, "siblings": siblings}


@contextmanager
def running():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
