"""A hub on this machine, for both `huggingface_hub` and `laguna-rt`."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "org/model"


def is_large(name):
    return name.endswith(".safetensors")


def git_id(contents):
    return hashlib.sha1(b"blob %d\0%s" % (len(contents), contents)).hexdigest()


def blob_name(name, contents):
    return hashlib.sha256(contents).hexdigest() if is_large(name) else git_id(contents)


def listed(name, contents):
    entry = {"type": "file", "path": name, "size": len(contents), "oid": blob_name(name, contents)}
    if is_large(name):
        pointer = entry["oid"].encode()
        entry["lfs"] = {"oid": entry["oid"], "size": len(contents), "pointerSize": len(pointer)}
        entry["oid"] = git_id(pointer)
    return entry


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.fetched = []
        self.upload(files)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def files(self):
        return self.commits.get(self.refs.get("main"), {})

    def upload(self, changed):
        """Make a new commit on `main`."""
        commit = git_id(b"%d" % len(self.commits))
        self.commits[commit] = self.files | changed
        self.refs["main"] = commit

    def take_fetched(self):
        """The names of the files that have been sent, even in part, since the last call."""
        fetched, self.fetched = set(self.fetched), []
        return fetched


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = re.match(rf"(?:/api/models)?/{MODEL}/(\w+)/([^/?]+)/?([^?]*)", self.path)
        if not route:
            return self.answer(404, b"")
        action, revision, name = route.groups()
        commit = hub.refs.get(revision, revision)
        files = hub.commits[commit]
        if action == "revision":
            return self.answer(200, json.dumps({"id": MODEL, "sha": commit}).encode())
        if action == "tree":
            return self.answer(200, json.dumps([listed(*file) for file in files.items()]).encode())
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        contents = files[name]
        headers["ETag"] = f'"{blob_name(name, contents)}"'
        if self.command == "GET":
            hub.fetched.append(name)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = map(int, asked.groups())
            headers["Content-Range"] = f"bytes {first}-{last}/{len(contents)}"
            return self.answer(206, contents[first : last + 1], headers)
        return self.answer(200, contents, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
