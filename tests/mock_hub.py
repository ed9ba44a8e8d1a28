"""A stand-in for the Hugging Face Hub on a loopback port, with just enough of its API for a login and an upload."""

import base64
import json
import os
import re
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants

_ROLES = {"hf_write": "write", "hf_read": "read"}


class MockHub:
    """Inside `with MockHub() as hub`, this process and its children are logged in to the mock as "someone"."""

    def __init__(self):
        self.files = {}
        """For each repository, its files' bytes by path."""
        self.private, self.large_files = {}, {}
        self.refuses_commits = False

    def __enter__(self):
        self._exit = ExitStack()
        server = self._exit.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.hub, self.url = self, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._exit.callback(server.shutdown)
        self.env = {"HF_ENDPOINT": self.url, "HF_TOKEN": "hf_write", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        self._exit.enter_context(mock.patch.dict(os.environ, self.env))
        settings = {"ENDPOINT": self.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        settings["HF_HUB_DISABLE_TELEMETRY"] = True
        self._exit.enter_context(mock.patch.multiple(constants, HF_TOKEN_PATH=os.devnull, **settings))
        return self

    def __exit__(self, *_):
        self._exit.close()

    def answer(self, path, token, body):
        """The status and the JSON of the response."""
        if path.startswith("/large/"):
            self.large_files[path.removeprefix("/large/")] = body
            return 200, {}
        if token not in _ROLES:
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            teams = [{"name": "team", "roleInOrg": "write"}, {"name": "library", "roleInOrg": "read"}]
            return 200, {"name": "someone", "orgs": teams, "auth": {"accessToken": {"role": _ROLES[token]}}}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            status = 409 if name in self.files else 200
            self.files.setdefault(name, {})
            self.private.setdefault(name, request.get("private") or request.get("visibility") == "private")
            return status, {"url": f"{self.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            targets = [one | {"actions": {"upload": {"href": f"{self.url}/large/{one['oid']}"}}} for one in objects]
            return 200, {"objects": targets}
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(tree|preupload|commit)/main", path)
        if not match or match[1] not in self.files:
            return 404, {"error": f"The mock has no {path}"}
        return getattr(self, f"_{match[2]}")(match[1], body)

    def _tree(self, name, _):
        return 200, [{"type": "file", "path": path, "size": 1, "oid": "0" * 40} for path in self.files[name]]

    def _preupload(self, _, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def _commit(self, name, body):
        if self.refuses_commits:
            return 403, {"error": "The storage quota is used up"}
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del self.files[name][value["path"]]
            elif kind != "header":
                large = kind == "lfsFile"
                content = self.large_files[value["oid"]] if large else base64.b64decode(value["content"])
                self.files[name][value["path"]] = content
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.hub.answer(self.path.partition("?")[0], token, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
