"""A stand-in for the model hub, on loopback: the calls that huggingface_hub makes to list, download and upload."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_StandInSecretToken0123456789"


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.private, self.gated, self.blobs, self.downloads = {}, {}, set(), {}, []
        self.busy = set()  # paths that are refused once, as if by a rate limit
        self.on_commit = lambda: None
        self.gives_ranges = True
        self.signs_addresses = False  # of weights, under another host name. The first one has expired.
        self.signed_requests = []  # their Authorization headers
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}

    def commit_of(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()


def _listed(name, data):
    lfs = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}}
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return entry | (lfs if name.endswith(".gguf") else {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, content=b"", status=200, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def send(self, data, **headers):
        if not (
            self.server.gives_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""))
        ):
            return self.answer(data, **headers)
        part = data[(first := int(asked[1])) : int(asked[2]) + 1]
        return self.answer(part, 206, Content_Range=f"bytes {first}-{first + len(part) - 1}/{len(data)}", **headers)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path, body = unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path in hub.busy:
            hub.busy.remove(path)
            return self.answer({"error": "slow down"}, 429, RateLimit='"api";r=0;t=0')
        if path == "/api/models":  # a model on each page
            query = parse_qs(url.query)
            author, page = query["author"][0], int(query.get("page", [0])[0])
            ids = [repo for repo in hub.repos if repo.startswith(author + "/")][page:]
            link = {"Link": f'<{hub.url}/api/models?author={author}&page={page + 1}>; rel="next"'} if ids[1:] else {}
            return self.answer([{"id": repo} for repo in ids[:1]], **link)
        if path.startswith("/api/collections/"):
            items = [{"_id": "1", "id": "acme/small", "type": kind, "position": 0} for kind in ("dataset", "model")]
            about = {
                "title": "",
                "owner": {},
                "lastUpdated": "2025-01-01T00:00:00.000Z",
                "position": 0,
                "private": False,
            }
            return self.answer({"slug": path, "items": items, "theme": "", "upvotes": 0, **about})
        if path.startswith("/signed/"):
            hub.signed_requests.append(self.headers.get("Authorization"))
            _, _, owner, repo, name = path.split("/")
            return self.send(hub.repos[f"{owner}/{repo}"][name]) if hub.signed_requests[1:] else self.answer({}, 403)
        if path == "/api/validate-yaml":
            return self.answer({})
        if path.startswith("/blobs/"):
            hub.blobs[path[7:]] = body
            return self.answer()
        if path == "/api/repos/create":
            request = json.loads(body)
            known = (repo := f"{request['organization']}/{request['name']}") in hub.repos
            hub.repos.setdefault(repo, {})
            hub.private.setdefault(
                repo, not known and (request.get("private") or request.get("visibility") == "private")
            )
            return self.answer({"url": f"{hub.url}/{repo}"}, 409 if known else 200)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.repos:
            return self.answer({"error": "not found"}, 404, X_Error_Code="RepoNotFound")
        return self.in_repo(match[1], match[2], match[4], body)

    def in_repo(self, repo, action, name, body):
        hub, files = self.server, self.server.repos[repo]
        if action == "tree":
            return self.answer([_listed(*item) for item in files.items()])
        if action == "resolve" and (repo in hub.gated or name not in files):
            return (
                self.answer({}, 403, X_Error_Code="GatedRepo")
                if name in files
                else self.answer({}, 404, X_Error_Code="EntryNotFound")
            )
        if action == "resolve":
            hub.downloads += [f"{repo}/{name}"] * (self.command == "GET")
            about = {"ETag": hashlib.sha1(files[name]).hexdigest(), "X_Repo_Commit": hub.commit_of(repo)}
            if hub.signs_addresses and name.endswith(".safetensors"):
                address = f"http://localhost:{hub.server_port}/signed/{repo}/{name}"
                return self.answer(b"", 302, Location=address, X_Linked_Size=len(files[name]), **about)
            return self.send(files[name], **about)
        if action == "preupload":
            modes = {f["path"]: "lfs" if f["path"].endswith(".gguf") else "regular" for f in json.loads(body)["files"]}
            return self.answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if action == "info":
            wanted = json.loads(body)["objects"]
            return self.answer(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in wanted]}
            )
        if action == "commit":
            assert self.headers["Authorization"] == f"Bearer {TOKEN}"
            hub.on_commit()
            header, *lines = map(json.loads, body.splitlines())
            if header["value"].get("parentCommit") not in (None, hub.commit_of(repo)):
                return self.answer({"error": "a commit has happened since"}, 412)
            for key, value in ((line["key"], line["value"]) for line in lines):
                if key == "deletedFile":
                    del files[value["path"]]
                else:
                    data = hub.blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                    files[value["path"]] = data
            return self.answer({"commitUrl": f"{hub.url}/{repo}/commit/1", "commitOid": "1"})
        siblings = [{"rfilename": name} for name in files]
        return self.answer(
            {"id": repo, "sha": hub.commit_of(repo), "private": hub.private.get(repo, False), "siblings": siblings}
        )

    do_HEAD = do_POST = do_PUT = do_GET
