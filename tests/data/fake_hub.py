"""A loopback server with the part of the Hub's API that `datasets` streams from."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "someone/corpus"


class FakeHub(ThreadingHTTPServer):
    """Serves `REPOSITORY`. `get_failure(path)` may return a status, or 0 to disconnect."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.sent_bytes, self.get_failure = {}, 0, lambda path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_commit(self, files):
        """Point `main` at `files`, which maps paths to bytes, and return the commit hash."""
        self.head = hashlib.sha1(str(time.perf_counter_ns()).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, status, body=b"", **headers):
        body = json.dumps(body).encode() if isinstance(body, list | dict) else body
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if (status := hub.get_failure(path)) is not None:
            return self.send_body(status) if status else None
        match = re.fullmatch(f"(?:/api)?/datasets/{REPOSITORY}(?:/([^/]+)/([^/]+)/?(.*))?", path)
        if not match:
            return self.send_body(404, X_Error_Code="RepoNotFound")
        action, revision, name = match.groups()
        commit = hub.head if revision in (None, "main") else revision
        files = hub.commits[commit]
        if action in (None, "revision"):
            return self.send_body(200, {"id": REPOSITORY, "sha": commit})
        if action in ("tree", "paths-info"):
            entries = [
                {"type": "file", "path": key, "size": len(data), "oid": commit}
                for key, data in files.items()
            ]
            return self.send_body(200, entries)
        if name not in files:
            return self.send_body(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if bounds := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send_body(206, files[name][int(bounds[1]) : int(bounds[2]) + 1])
        etag = hashlib.sha1(f"{commit}{name}".encode()).hexdigest()
        return self.send_body(200, files[name], X_Repo_Commit=commit, ETag=f'"{etag}"')

    do_HEAD = do_POST = do_GET
