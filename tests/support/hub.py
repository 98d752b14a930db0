"""A Hub on loopback, for the real `huggingface_hub` client.

    with Hub() as hub:
        repo = hub.seed("acme/model", {"config.json": "{}"}, gated=True)  # Or a folder in place of the files.
        cli("check", env=hub.environ())  # In a child process.
        hub.patch(monkeypatch)  # In this one.
        hub.fail("POST .*/commit/", 503, times=2)
        assert repo.files["config.json"] == b"{}"

The tokens: WRITE_TOKEN and READ_TOKEN are those of the user `tester`, a member of `acme`; STRANGER_TOKEN is not.
"""

import base64
import hashlib
import json
import re
import tempfile
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlencode

from .hub_repo import Blob, Repo
from .loopback import Refusal, Response, Service, route

USER, ORG = "tester", "acme"
WRITE_TOKEN, READ_TOKEN, STRANGER_TOKEN = "hf_loopback_write", "hf_loopback_read", "hf_loopback_stranger"
MANAGER_TOKEN = "hf_loopback_manager"  # Like WRITE_TOKEN, but it may not call endpoints.
ACCOUNTS = {
    MANAGER_TOKEN: (USER, [ORG], "write"),
    WRITE_TOKEN: (USER, [ORG], "write"),
    READ_TOKEN: (USER, [ORG], "read"),
    STRANGER_TOKEN: ("stranger", [], "write"),
}
DATE = "2026-01-01T00:00:00.000Z"
ID = r"([^/]+/[^/]+)"


class Hub(Service):
    page_size = 50

    def __init__(self):
        super().__init__()
        self.repos, self._uploads = {}, {}
        self.stale_heads = {}  # What a mirror lists for a (repo, revision), in place of the commit that it serves.
        self._home = tempfile.TemporaryDirectory(prefix="hub-home-")

    def seed(self, repo_id, files=None, *, private=False, gated=False, lfs=()):
        """A new `Repo`. `files` is a folder or {path: bytes or text}; `lfs` names more files to store in LFS."""
        repo = self.repos[repo_id] = Repo(repo_id, private=private, gated=gated)
        if files:
            repo.commit(files, "Upload the model", lfs=lfs)
        return repo

    def environ(self, token=WRITE_TOKEN):
        """Variables that point a child process here, with a cache of its own. `token=None` leaves it signed out."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": token or "",
            "HF_READ_TOKEN": "",
            "HF_HOME": self._home.name,
            "HF_HUB_CACHE": f"{self._home.name}/hub",
            "HF_TOKEN_PATH": f"{self._home.name}/token",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }

    def patch(self, monkeypatch, token=WRITE_TOKEN):
        """Point this process, and its children, here. The client reads its variables once, on import."""
        from huggingface_hub import constants, hf_api

        environ = self.environ(token)
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setattr(constants, name, environ[name])
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)

    def api(self, token=WRITE_TOKEN):
        from huggingface_hub import HfApi

        return HfApi(endpoint=self.url, token=token or False)

    def close(self):
        super().close()
        self._home.cleanup()

    @route("GET", "/api/whoami-v2")
    def _whoami(self, request):
        name, orgs, role = account(request, required=True)
        auth = {"type": "access_token", "accessToken": {"displayName": "loopback", "role": role}}
        return {"type": "user", "name": name, "orgs": [{"name": org} for org in orgs], "auth": auth}

    @route("POST", "/api/repos/create")
    def _create(self, request):
        options = request.json
        repo_id = f"{options.get('organization') or account(request, required=True)[0]}/{options['name']}"
        require_write(request, repo_id)
        if self._find(repo_id):
            raise Refusal(409, "You already created this model repo", url=f"{self.url}/{repo_id}")
        self.seed(repo_id, private=options.get("private") or options.get("visibility") == "private")
        return {"url": f"{self.url}/{repo_id}"}

    @route("GET", f"/api/models/{ID}(?:/revision/(.+))?")
    def _info(self, request, repo_id, revision):
        repo, commit = self._open(request, repo_id, revision)
        siblings = [{"rfilename": path} for path in sorted(commit.tree)]
        if request.query.get("blobs"):
            for sibling in siblings:
                blob = commit.tree[sibling["rfilename"]]
                sibling |= {"size": len(blob.data), "blobId": blob.oid, **_lfs(blob, "sha256")}
        gated = repo.gated and "manual"
        sha = self.stale_heads.get((repo.id, revision or "main"), commit.sha)
        return {"id": repo.id, "sha": sha, "private": repo.private, "gated": gated, "siblings": siblings}

    @route("GET", f"/api/models/{ID}/auth-check(/write)?")
    def _auth_check(self, request, repo_id, write):
        repo, _ = self._open(request, repo_id, content=True)
        if write:
            require_write(request, repo.id)
        return {}

    @route("GET", f"/api/models/{ID}/tree/([^/]+)(?:/(.+))?")
    def _tree(self, request, repo_id, revision, folder):
        entries = _entries(self._open(request, repo_id, revision)[1])
        if folder and folder not in entries:
            raise Refusal(404, f"{folder} does not exist on {revision}", "EntryNotFound")
        deep, prefix = request.query.get("recursive", "").lower() in ("true", "1"), f"{folder}/" if folder else ""
        listed = [path for path in entries if path.startswith(prefix) and (deep or "/" not in path[len(prefix) :])]
        return self._page(request, [entries[path] for path in listed])

    @route("POST", f"/api/models/{ID}/paths-info/(.+)")
    def _paths_info(self, request, repo_id, revision):
        entries = _entries(self._open(request, repo_id, revision)[1])
        return [entries[path] for path in parse_qs(request.body.decode()).get("paths", []) if path in entries]

    @route("GET", f"/api/models/{ID}/commits/(.+)")
    def _commits(self, request, repo_id, revision):
        history = self._open(request, repo_id, revision, content=True)[1].history
        common = {"authors": [{"user": USER}], "date": DATE}
        return self._page(
            request, [{"id": c.sha, "title": c.title, "message": c.description, **common} for c in history]
        )

    @route("GET", f"/api/models/{ID}/discussions")
    def _discussions(self, request, repo_id):
        repo, _ = self._open(request, repo_id)
        common = {"createdAt": DATE, "repo": {"name": repo.id, "type": "model"}, "isPullRequest": True}
        found = [
            each | common
            for each in reversed(repo.pull_requests)
            if request.query.get("status", each["status"]) in (each["status"], "all")
            and request.query.get("author", each["author"]["name"]) == each["author"]["name"]
        ]
        return {"count": len(found), "start": 0, "discussions": found}

    @route("POST", f"/api/models/{ID}/preupload/(.+)")
    def _preupload(self, request, repo_id, revision):
        _, commit = self._open_to_write(request, repo_id, revision)

        def advise(path, size, sample):
            mode = "lfs" if commit.routes_to_lfs(path, size, base64.b64decode(sample)) else "regular"
            oid = commit.tree[path].etag if path in commit.tree else None
            return {"path": path, "uploadMode": mode, "shouldIgnore": commit.ignores(path), "oid": oid}

        return {"files": [advise(**each) for each in request.json["files"]]}

    @route("POST", f"/api/models/{ID}/commit/(.+)")
    def _commit(self, request, repo_id, revision):
        (_, header), *operations = (json.loads(line).values() for line in request.body.splitlines())
        with self.lock:
            repo, parent = self._open_to_write(request, repo_id, revision)
            if pull := request.query.get("create_pr"):  # It branches from the parent that it names, however old.
                parent = repo.at(header.get("parentCommit", revision))
            elif not parent.sha.startswith(header.get("parentCommit", "")):
                raise Refusal(412, "A commit has happened since. Please refresh and try again.")
            tree, url = self._apply(dict(parent.tree), operations), None
            if pull:
                number, author = len(repo.pull_requests) + 1, {"name": account(request)[0]}
                repo.pull_requests.append(
                    {"num": number, "title": header["summary"], "status": "open", "author": author}
                )
                revision, url = f"refs/pr/{number}", f"{self.url}/{repo.id}/discussions/{number}"
            sha = repo.record(revision, parent, tree, header["summary"], header.get("description", "")).sha
        return {"commitOid": sha, "commitUrl": f"{self.url}/{repo.id}/commit/{sha}", "pullRequestUrl": url}

    @route("POST", "/api/validate-yaml")
    def _validate_card(self, request):
        return {"errors": [], "warnings": []}

    @route("POST", rf"/{ID}\.git/info/lfs/objects/batch")
    def _lfs_batch(self, request, repo_id):
        self._open(request, repo_id)
        account(request, required=True)
        objects = request.json["objects"]
        for each in objects:
            if each["oid"] not in self._uploads:
                each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    @route("PUT", "/lfs/([0-9a-f]{64})")
    def _lfs_upload(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise Refusal(400, "The upload does not match its hash")
        self._uploads[oid] = request.body
        return {}

    @route("GET HEAD", f"/{ID}/resolve/([^/]+)/(.+)")
    def _resolve(self, request, repo_id, revision, path):
        _, commit = self._open(request, repo_id, revision, content=True)
        headers = {"X-Repo-Commit": commit.sha, "Accept-Ranges": "bytes"}
        if path not in commit.tree:
            raise Refusal(404, "Entry not found", "EntryNotFound", headers)
        data, headers["ETag"] = commit.tree[path].data, f'"{commit.tree[path].etag}"'
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            return Response(data, 200, headers)
        start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        if start > last:
            raise Refusal(416, "Range not satisfiable", headers={"Content-Range": f"bytes */{len(data)}"})
        return Response(data[start : last + 1], 206, headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"})

    def download(self, repo_id, revision, folder):
        """Write a commit's files to a folder, without the client."""
        for path, data in self._find(repo_id).at(revision).files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(data)

    def _find(self, repo_id):
        return next((repo for name, repo in self.repos.items() if name.lower() == repo_id.lower()), None)

    def _open(self, request, repo_id, revision=None, *, content=False):
        repo, (user, orgs, _) = self._find(repo_id), account(request)
        member = repo and repo.id.split("/")[0] in (user, *orgs)
        if not repo or (repo.private and not member):
            raise Refusal(404 if user else 401, "Repository not found", "RepoNotFound")
        if content and repo.gated and not member and user not in repo.granted:
            raise Refusal(403 if user else 401, f"Access to model {repo.id} is restricted.", "GatedRepo")
        if not (commit := repo.at(revision or "main")):
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return repo, commit

    def _open_to_write(self, request, repo_id, revision):
        repo, commit = self._open(request, repo_id, revision, content=True)
        # Anyone whose token may write can propose a change.
        require_write(request, account(request, required=True)[0] if request.query.get("create_pr") else repo.id)
        return repo, commit

    def _apply(self, tree, operations):
        for kind, value in operations:
            path = value["path"]
            if kind == "file":
                tree[path] = Blob(base64.b64decode(value["content"]))
            elif kind == "lfsFile":
                tree[path] = Blob(self._uploads[value["oid"]], lfs=True)
            elif kind == "deletedFolder":
                tree = {name: blob for name, blob in tree.items() if not name.startswith(path.rstrip("/") + "/")}
            elif tree.pop(path, None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        return tree

    def _page(self, request, items):
        start = int(request.query.get("cursor", 0))
        end = start + self.page_size
        link = f'<{self.url}{request.path}?{urlencode(request.query | {"cursor": end})}>; rel="next"'
        return Response(items[start:end], 200, {"Link": link} if end < len(items) else {})


def account(request, *, required=False):
    """The user, their organisations and the token's role."""
    if request.token in ACCOUNTS:
        return ACCOUNTS[request.token]
    if request.token or required:
        raise Refusal(401, "Invalid credentials in Authorization header")
    return None, [], None


def require_write(request, repo_id):
    user, orgs, role = account(request, required=True)
    if role != "write" or repo_id.split("/")[0] not in (user, *orgs):
        raise Refusal(403, "Forbidden: you must use a write token with access to this namespace")


def _entries(commit):
    entries = {}
    for path, blob in sorted(commit.tree.items()):
        for folder in map(str, reversed(PurePosixPath(path).parents[:-1])):
            entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": Blob(folder.encode()).oid}
        entries[path] = {"type": "file", "path": path, "size": len(blob.data), "oid": blob.oid, **_lfs(blob, "oid")}
    return entries


def _lfs(blob, key):
    return {"lfs": {key: blob.sha256, "size": len(blob.data), "pointerSize": len(blob.stored)}} if blob.lfs else {}
