"""A small Hub on loopback. Each folder under its root is the repository me/FOLDER."""

import hashlib
import json
import os
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT, NEWER = "c0ffee" + "0" * 34, "decade" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if listing := re.fullmatch(r"/api/models/me/([^/]+)/(refs|tree)\b.*", self.path):
            return self.list_for_llama_cpp(self.server.root / listing[1], listing[2])
        route = r"/(?:api/models/)?me/([^/]+)/(?:revision|resolve)/([^/?]+)(?:/([^?]+))?.*"
        if not (parts := re.fullmatch(route, self.path)):
            return self.reply(404)
        repo, revision, file = parts.groups()
        self.commit = self.server.main if revision == "main" else revision
        folder = self.server.root / (f"{repo}@newer" if self.commit == NEWER else repo)
        if repo == "gated":
            return self.reply(403, error="GatedRepo")
        if not folder.exists():
            return self.reply(404, error="RepoNotFound")
        if self.commit not in (COMMIT, NEWER):
            return self.reply(404, error="RevisionNotFound")
        if file is None:
            siblings = [{"rfilename": p.relative_to(folder).as_posix()} for p in folder.rglob("*") if p.is_file()]
            return self.reply(200, json.dumps({"id": f"me/{repo}", "sha": self.commit, "siblings": siblings}).encode())
        if not (folder / file).exists():
            return self.reply(404, error="EntryNotFound")
        claimed = 1 << 59 if repo == "huge" and file.endswith((".safetensors", ".gguf")) else None
        whole = (folder / file).read_bytes()
        etag = hashlib.sha256(whole).hexdigest()
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if self.server.has_ranges else None
        body = whole[int(asked[1]) : int(asked[2] or len(whole)) + 1] if asked else whole
        if self.command == "HEAD":
            return self.reply(200, body, length=claimed, etag=etag)
        if file in self.server.breaking:  # the connection breaks off, and the next one is refused
            sent, self.server.breaking[file] = self.server.breaking[file], 0
            return self.reply(200, body[:sent], length=len(body)) if sent else self.reply(403)
        self.server.sent[file] += len(body)
        return self.reply(206 if asked else 200, body, etag=etag)

    do_HEAD = do_GET

    def list_for_llama_cpp(self, folder, part):
        if part == "refs":
            return self.reply(200, json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]}).encode())
        tree = [
            {"type": "file", "path": path.name, "lfs": {"oid": hashlib.sha256(path.read_bytes()).hexdigest()}}
            for path in sorted(folder.iterdir())
        ]
        return self.reply(200, json.dumps(tree).encode())

    def reply(self, status, body=b"", error=None, length=None, etag=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.send_header("ETag", etag or hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.commit)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wanted only a header hangs up
                self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.requests, self.main = root, [], COMMIT
        self.sent, self.breaking, self.has_ranges = Counter(), {}, True

    def environment(self, home):
        """For a program that knows no other Hub, and keeps its caches under `home`."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= dict.fromkeys(("HF_ENDPOINT", "MODEL_ENDPOINT"), f"http://127.0.0.1:{self.server_port}")
        env |= {"no_proxy": "127.0.0.1", "HF_HOME": str(home / ".client"), "LLAMA_CACHE": str(home / ".llama")}
        return env | {"GGUF_SURGERY_CACHE": str(home / ".cache")}

    @contextmanager
    def serving(self):
        with self:
            threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()
