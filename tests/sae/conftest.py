import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from support import D_MODEL, randn

REPO = "someone/saes"


@pytest.fixture(autouse=True)
def isolated_rng():
    """The other libraries draw from, and reseed, the global generator."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def x():
    """Off centre, and far from unit scale."""
    return 7 * randn(96, D_MODEL) + 3


@pytest.fixture
def assert_matches(record_property):
    """Checks an SAE's latents and outputs against another implementation's, to 1e-5 relative."""

    def assert_close(sae, x, latents, outputs):
        assert 0.01 < (latents != 0).float().mean() < 0.9
        with torch.no_grad():
            for actual, expected in [(sae.encode(x), latents), (sae(x), outputs)]:
                error = float((actual - expected).abs().max() / expected.abs().max())
                record_property("relative_error", error)
                assert error < 1e-5

    return assert_close


@pytest.fixture
def perturb_parameters():
    """Moves another library's parameters away from their initial zeros, ties and unit norms."""

    def perturb(module):
        for name, parameter in module.named_parameters():
            noise = torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.05)
            parameter.data += noise.abs() if "threshold" in name else noise
        return module

    return perturb


class FakeHubHandler(BaseHTTPRequestHandler):
    """A subset of the Hub's HTTP API. `server.repos` maps a name to its commits."""

    def log_message(self, *_):
        pass

    def send_reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        if (repo := path.removeprefix("/").removesuffix("/revision/main")) in self.server.repos:
            info = {"id": repo, "sha": f"{len(self.server.repos[repo]) - 1:040d}"}
            return self.send_reply(info | {"private": repo in self.server.private_repos})
        route = re.fullmatch(r"/([^/]+/[^/]+)/(resolve|tree)/([^/]+)/?(.*)", path)
        if not route or route[1] not in self.server.repos:
            return self.send_reply({}, 404, X_Error_Code="RepoNotFound")
        commits = self.server.repos[route[1]]
        index = len(commits) - 1 if route[3] == "main" else int(route[3])
        files, commit = commits[index], {"X_Repo_Commit": f"{index:040d}"}
        if route[2] == "tree":
            return self.send_reply(
                [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in files]
            )
        if route[4] not in files:
            return self.send_reply({}, 404, X_Error_Code="EntryNotFound", **commit)
        self.server.served.add(route[4])
        content = files[route[4]]
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send_reply(content[int(byte_range[1]) : int(byte_range[2]) + 1], 206)
        self.send_reply(content, ETag=hashlib.sha1(content).hexdigest(), **commit)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        lines, address = [json.loads(line) for line in body.splitlines()], self.server.address
        if self.path == "/api/repos/create":
            if REPO in self.server.repos:  # The Hub leaves its visibility unchanged.
                return self.send_reply({"url": f"{address}/{REPO}"}, 409)
            self.server.repos[REPO] = [{}]
            if lines[0].get("visibility") == "private":
                self.server.private_repos.add(REPO)
            return self.send_reply({"url": f"{address}/{REPO}"})
        if "/preupload/" in self.path:
            self.server.preupload_count += 1
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_reply({"files": [file | mode for file in lines[0]["files"]]})
        if "/commit/" in self.path:
            commits = self.server.repos[REPO]
            commits.append(files := dict(commits[-1]))
            for line in lines[1:]:
                files.pop(line["value"]["path"], None)
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            commit = f"{len(commits) - 1:040d}"
            return self.send_reply(
                {"commitUrl": f"{address}/{REPO}/commit/{commit}", "commitOid": commit}
            )
        self.send_reply({})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler)
    server.address, server.repos, server.served = (
        f"http://127.0.0.1:{server.server_port}",
        {},
        set(),
    )
    server.private_repos, server.preupload_count = set(), 0
    template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": server.address,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "fake-token")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()
