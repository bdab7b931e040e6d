"""A Hugging Face hub on loopback, whose one open model is org/open, as is its one data set."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

from fleetx.common import hub
from tests.web_server import Handler, Server

_API = r"/api/(?:models|datasets)/org/(\w+)(?:/(revision|tree|paths-info)/(\w+)(/.*)?)?"
_FILE = r"(?:/datasets)?/org/(\w+)/(resolve)/(\w+)/(.+)"


class MockHub(Server):
    def __init__(self):
        super().__init__(_Handler)
        self.commits, self.branches = {}, {}
        self.failing = set()  # the files that get an error; with "", all requests do
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(Path("hub").absolute()),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def publish(self, folder, branch="main"):
        """Returns the new commit."""
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(x.relative_to(folder)): x.read_bytes() for x in paths}
        commit = hashlib.sha1(repr([len(self.commits), files]).encode()).hexdigest()
        self.branches[branch], self.commits[commit] = commit, files
        return commit


@contextmanager
def serving_hub():
    """This process's client uses it. Other processes do if they get its `variables`."""
    with MockHub() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        patch.setattr(constants, "ENDPOINT", endpoint := server.variables["HF_ENDPOINT"])
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", server.variables["HF_HUB_CACHE"])
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield server
        finally:
            server.shutdown()
            hub.refresh()


class _Handler(Handler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if not (match := re.fullmatch(_API, path) or re.fullmatch(_FILE, path)):
            return self.answer(404)
        model, kind, revision, name = match.groups("")
        if self.server.failing & {"", name}:
            return self.answer(424)  # the client would retry a 503 for half a minute
        if model == "forbidden":
            return self.answer(403)
        if model != "open" and (model != "gated" or (kind == "resolve" and name != "README.md")):
            code = "GatedRepo" if model == "gated" else "RepoNotFound"
            return self.answer(401, {"X-Error-Code": code})
        commit = self.server.branches.get(revision or "main", revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        tags = {x: hashlib.sha1(body).hexdigest() for x, body in files.items()}
        if kind in ("tree", "paths-info"):
            return self.answer(200, body=json.dumps(self.tree(files, tags, kind, name)).encode())
        if kind != "resolve":
            about = {"id": model, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
            return self.answer(200, body=json.dumps(about).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(name, files[name], {"X-Repo-Commit": commit, "ETag": tags[name]})

    do_HEAD = do_POST = do_GET

    def tree(self, files, tags, kind, folder):
        folders = {str(x) for name in files for x in Path(name).parents[:-1]}
        items = [{"type": "directory", "path": x, "oid": "0"} for x in sorted(folders)]
        items += [{"type": "file", "path": x, "size": len(files[x]), "oid": tags[x]} for x in tags]
        if kind == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return [x for x in items if x["path"] in asked["paths"]]
        top, is_deep = Path(folder.strip("/")), "recursive=true" in self.path.lower()
        return [x for x in items if top in Path(x["path"]).parents[: None if is_deep else 1]]
