"""A Hub on loopback, for the real client. It speaks the LFS protocol, and not Xet.

with StandIn(home) as hub:
    hub.add("owner/model", folder)
    hub.point_client(monkeypatch)  # this process, and those that it starts
"""

import base64
import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import yaml

from tests.hub.repository import Repository, in_lfs, oid

TOKEN = "hf_DummyTokenOfTheStandInHub0123456789"
READ_TOKEN = "hf_DummyTokenThatOnlyReads0123456789"
LICENCES = ("apache-2.0", "mit", "other")

_REPO = r"([^/]+/[^/]+)"
_ROUTES = {
    "create": r"POST /api/repos/create",
    "validate": r"POST /api/validate-yaml",
    "info": rf"GET /api/models/{_REPO}(?:/revision/(.+))?",
    "tree": rf"GET /api/models/{_REPO}/tree/([^/]+)",
    "history": rf"GET /api/models/{_REPO}/commits/(.+)",
    "may_write": rf"GET /api/models/{_REPO}/auth-check/write",
    "branch": rf"POST /api/models/{_REPO}/branch/(.+)",
    "preupload": rf"POST /api/models/{_REPO}/preupload/(.+)",
    "commit": rf"POST /api/models/{_REPO}/commit/(.+)",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "put": rf"PUT /storage/{_REPO}/(\w+)",
    "get": rf"(?:GET|HEAD) /storage/{_REPO}/(\w+)/(.+)",
    "resolve": rf"(?:GET|HEAD) /{_REPO}/resolve/([^/]+)/(.+)",
}


@dataclass
class Request:
    method: str
    path: str
    route: str | None
    headers: dict
    body: bytes
    sent: int = 0  # bytes of a file


@dataclass
class Reply(Exception):
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


def error(status, message, code=None):
    headers = {"X-Error-Message": message, **({"X-Error-Code": code} if code else {})}
    return Reply(status, {"error": message}, headers)


class StandIn:
    def __init__(self, home):
        self.home, self.repos, self.requests = home, {}, []
        # Hooks, for faults. `before` may answer in the Hub's place; `after` may alter its answer.
        self.before = lambda request: None
        self.after = lambda request, reply: None
        self._lock = threading.RLock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_TOKEN_PATH": str(self.home / "token"),
            "HF_HUB_OFFLINE": "",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def point_client(self, monkeypatch):
        """The client reads its environment once, at import, which may have been long ago."""
        from huggingface_hub import constants

        for name, value in self.environment.items():
            if hasattr(constants, name):
                kind = type(getattr(constants, name))
                monkeypatch.setattr(constants, name, kind(value))
            monkeypatch.setenv(name, value)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    def add(self, name, folder, branch="main", **options):
        """Commit a folder's files, as if someone else had uploaded them."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return self.repos.setdefault(name, Repository(**options)).commit(branch, files)

    def seen(self, *routes):
        return [request for request in self.requests if request.route in routes]

    def answer(self, method, path, headers, body):
        matches = {route: re.fullmatch(p, f"{method} {path}") for route, p in _ROUTES.items()}
        route = next((route for route, match in matches.items() if match), None)
        request = Request(method, unquote(path), route, headers, body)
        self.requests.append(request)
        if reply := self.before(request):
            return reply
        if not route:
            return error(404, "No such route")
        try:
            with self._lock:
                parts = (part and unquote(part) for part in matches[route].groups())
                reply = getattr(self, f"_{route}")(request, *parts)
        except Reply as refusal:
            return refusal
        reply = reply if isinstance(reply, Reply) else Reply(body=reply)
        return self.after(request, reply) or reply

    def _authorize(self, request, write):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN, READ_TOKEN) or (write and not token):
            raise error(401, "Invalid credentials in Authorization header")
        if write and token != TOKEN:
            raise error(403, "This token cannot write")
        return token

    def _open(self, request, name, revision=None, write=False):
        token, repo = self._authorize(request, write), self.repos.get(name)
        if not repo or (repo.private and not token):
            raise error(404, "Not found", "RepoNotFound") if token else error(401, "Log in")
        if not (commit := repo.resolve(revision or "main")):
            raise error(404, "Invalid rev id", "RevisionNotFound")
        return repo, commit

    def _create(self, request):
        self._authorize(request, write=True)
        asked = json.loads(request.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repository(asked.get("visibility") == "private"))
        return Reply(status, {"url": f"{self.url}/{name}"})

    def _validate(self, request):
        front = yaml.safe_load(json.loads(request.body)["content"].split("\n---\n")[0])
        if front.get("license", "mit") in LICENCES:
            return {}
        return Reply(400, {"errors": [{"message": '"license" must be one of the known ones'}]})

    def _info(self, request, name, revision):
        repo, commit = self._open(request, name, revision)
        siblings = [{"rfilename": file} for file in repo.files(commit)]
        return {"id": name, "sha": commit, "private": repo.private, "siblings": siblings}

    def _tree(self, request, name, revision):
        repo, commit = self._open(request, name, revision)
        return list(repo.tree(commit))

    def _history(self, request, name, revision):
        repo, head = self._open(request, name, revision)
        rest = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
        return [{"id": commit, **rest} for commit in repo.history(head)]

    def _may_write(self, request, name):
        self._open(request, name, write=True)
        return {}

    def _branch(self, request, name, branch):
        start = json.loads(request.body).get("startingPoint")
        repo, commit = self._open(request, name, start, write=True)
        if branch in repo.branches:
            return error(409, "Reference already exists")
        repo.branches[branch] = commit
        return {}

    def _preupload(self, request, name, revision):
        repo, commit = self._open(request, name, revision, write=True)
        held, files = repo.files(commit), json.loads(request.body)["files"]
        for file in files:
            path = file["path"]
            file |= {"uploadMode": "lfs" if in_lfs(path) else "regular", "shouldIgnore": False}
            file["oid"] = oid(path, held[path]) if path in held else None
        return {"files": files}

    def _batch(self, request, name):
        repo, _ = self._open(request, name, write=True)
        objects = json.loads(request.body)["objects"]
        for item in objects:
            if item["oid"] not in repo.stored:
                item["actions"] = {"upload": {"href": f"{self.url}/storage/{name}/{item['oid']}"}}
        return {"objects": objects}

    def _put(self, request, name, digest):
        if oid(".safetensors", request.body) != digest:
            return error(400, "Bad digest")
        self.repos[name].stored[digest] = request.body
        return {}

    def _commit(self, request, name, branch):
        repo, head = self._open(request, name, branch, write=True)
        header, *lines = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", head) != head:
            return error(412, "A commit has happened since")
        changes = {}
        for line in lines:
            path, value = line["value"]["path"], line["value"]
            if line["key"] == "file":
                changes[path] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                changes[path] = repo.stored[value["oid"]]
            elif path in repo.files(head):
                changes[path] = None
            else:
                return error(404, "A file with this name doesn't exist", "EntryNotFound")
        commit = repo.commit(branch, changes)
        return {"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit}

    def _resolve(self, request, name, revision, file):
        repo, commit = self._open(request, name, revision)
        if repo.gated:
            return error(403, "Access is restricted", "GatedRepo")
        if (data := repo.files(commit).get(file)) is None:
            return error(404, "Entry not found", "EntryNotFound")
        if in_lfs(file):  # as on the Hub, these are served from elsewhere
            link = f"{self.url}/storage/{name}/{commit}/{quote(file)}"
            facts = {"X-Linked-Etag": f'"{oid(file, data)}"', "X-Linked-Size": len(data)}
            return Reply(302, b"", {"Location": link, "X-Repo-Commit": commit, **facts})
        return self._get(request, name, commit, file)

    def _get(self, request, name, commit, file):
        data = self.repos[name].files(commit)[file]
        reply = Reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{oid(file, data)}"'})
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            reply.status, reply.body = 206, data[start : last + 1]
            reply.headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        request.sent = len(reply.body) if request.method == "GET" else 0
        return reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # the tests kill clients
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.hub.answer(self.command, urlsplit(self.path).path, self.headers, body)
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *message):
        pass
