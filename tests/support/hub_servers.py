"""Stand-ins for AI Studio and Hugging Face on loopback, written from their clients' source."""

import base64
import hashlib
import json
import random
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

OWNER = "me"
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"
REVISION = r"(?P<revision>[\w.-]+)"
# A data set is kept under this prefix, as in its address.
DATASETS = "datasets/"
# As a status for `fail`: the connection is closed without an answer.
DROP = "drop"


def git_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pdparams"))


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = True
    license: str | None = None
    history: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    def head(self):
        """The newest commit. A test makes a new one simply by changing `files`."""
        ids = sorted((name, git_id(content)) for name, content in self.files.items())
        self.history.setdefault(commit := git_id(str(ids).encode()), dict(self.files))
        return commit

    def at(self, revision):
        """The commit that a branch, a tag or a commit names, and its files."""
        commit = self.tags.get(revision, revision)
        commit = self.head() if revision in ("main", "master", self.head()) else commit
        if commit not in self.history:
            raise Refusal(404, X_Error_Code="RevisionNotFound")
        return commit, self.history[commit]


class Refusal(Exception):
    def __init__(self, status, **headers):
        self.reply = status, {"message": "refused"}, headers


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").partition(" ")[2].strip()
        try:
            reply = self.server.hub.answer(self)
        except Refusal as refusal:
            reply = refusal.reply
        if reply == DROP:
            return
        status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = serve

    def json(self):
        return json.loads(self.body)

    def log_message(self, *_):
        pass


class Hub:
    """Repositories in memory, and git-lfs's protocol, which both hubs speak."""

    token: str
    routes: dict

    def __init__(self):
        self.repos, self.blobs = {}, {}
        self.requests, self.strays, self.failures = [], [], {}
        self.forces_public = False
        self.triggers, self.flakiness, self.random = {}, 0.0, random.Random(0)
        # The paths that each commit changed.
        self.commits = []
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.host = f"127.0.0.1:{self.server.server_port}"
        self.url = f"http://{self.host}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def add(self, name, files=(), private=True):
        """A repository with these files, or with a folder's. If it exists, this is a new commit."""
        if hasattr(files, "iterdir"):
            files = {path.name: path.read_bytes() for path in files.iterdir() if path.is_file()}
        repo = self.repos.setdefault(name, Repo())
        repo.files, repo.private = dict(files), private
        repo.head()
        return repo.files

    def fail(self, pattern, times=1000, status=403):
        """Answers the requests that match with `status` or `DROP`. A reply quotes the token."""
        self.failures[pattern] = times, status

    def be_flaky(self, share, seed=0):
        """Answers this share of all requests with 429, 500 or a dropped connection."""
        self.flakiness, self.random = share, random.Random(seed)

    def after(self, pattern, action):
        """Calls `action` once, when the first request that matches has its answer."""
        self.triggers[pattern] = action

    def seen(self, pattern):
        return [line for line in self.requests if re.search(pattern, line)]

    def answer(self, request):
        line = f"{request.command} {unquote(urlsplit(request.path).path)}"
        self.requests.append(line)
        for pattern, (times, status) in self.failures.items():
            if times and re.search(pattern, line):
                self.failures[pattern] = times - 1, status
                return self.refuse(request, status)
        if self.random.random() < self.flakiness:
            return self.refuse(request, self.random.choice([429, 500, DROP]))
        reply = self.route(request, line)
        for pattern in [pattern for pattern in self.triggers if re.search(pattern, line)]:
            self.triggers.pop(pattern, lambda: None)()
        return reply

    def refuse(self, request, status):
        if status == DROP:
            return DROP
        return status, *self.failure(f"over quota for {request.token}")

    def route(self, request, line):
        shared = {
            f"POST /{REPO}.git/info/lfs/objects/batch": "batch",
            r"PUT /lfs/(?P<oid>\w+)": "store",
            "POST /lfs/verify": "verify",
        }
        for pattern, method in (self.routes | shared).items():
            # As a proxy, it is asked for whole addresses, which are never its own.
            if request.path.startswith("/") and (match := re.fullmatch(pattern, line)):
                return getattr(self, method)(request, **match.groupdict())
        self.strays.append(f"{request.command} {request.path}")
        raise Refusal(404)

    def failure(self, message):
        return {"error": message}, {"Content-Type": "application/json"}

    def open(self, request, name, write=False):
        if (request.token or write) and request.token != self.token:
            raise Refusal(401)
        if name not in self.repos or (self.repos[name].private and not request.token):
            raise Refusal(404, X_Error_Code="RepoNotFound")
        return self.repos[name].files

    def read(self, request, name, revision):
        self.open(request, name)
        return self.repos[name].at(revision)

    def batch(self, request, repo):
        self.open(request, repo, write=True)
        objects = request.json()["objects"]
        for item in (item for item in objects if item["oid"] not in self.blobs):
            upload, verify = self.upload_action(item["oid"]), {"href": f"{self.url}/lfs/verify"}
            item["actions"] = {"upload": upload, "verify": verify}
        return {"objects": objects}

    def upload_action(self, oid):
        return {"href": f"{self.url}/lfs/{oid}"}

    def store(self, request, oid):
        self.blobs[oid] = request.body
        return 200, b"", {"Content-Md5": "unread"}

    def verify(self, request):
        oid = request.json()["oid"]
        if hashlib.sha256(self.blobs.get(oid, b"")).hexdigest() != oid:
            raise Refusal(404)
        return {}


class AIStudio(Hub):
    token = "studio-SECRET"
    routes = {  # noqa: RUF012
        "POST /modelcenter/v2/models/sdk/add": "create",
        "GET /modelcenter/v2/models/getSuffixBlackList": "forbidden",
        f"GET /api/v1/repos/{REPO}/tags/{REVISION}": "tag",
        f"GET /api/v1/repos/{REPO}/git/trees/{REVISION}": "tree",
        f"GET /api/v1/repos/{REPO}/contents/(?P<name>.+)": "describe",
        f"GET /api/v1/repos/{REPO}/media/(?P<name>.+)": "media",
        r"GET /cdn/(?P<oid>\w+)": "cdn",
        f"POST /api/v1/repos/{REPO}/preupload/master": "preupload",
        f"POST /api/v1/repos/{REPO}/contents": "commit",
        r"(?:POST|PUT|DELETE) /(?:v1/)?bucket/(?P<oid>\w+)": "storage",
    }

    def __init__(self):
        super().__init__()
        self.forbidden_suffixes = []

    def failure(self, message):
        return {"errorCode": 1, "errorMsg": message, "logId": "1"}, {}

    def create(self, request):
        asked = request.json()
        name = f"{OWNER}/{asked['repoName']}"
        if request.token != self.token or name in self.repos:
            message = "repo already created" if name in self.repos else "not signed in"
            return {"errorCode": 1, "errorMsg": message, "logId": "1"}
        private = asked["repoType"] == 0 and not self.forces_public
        self.repos[name] = Repo({}, private, asked.get("license"))
        return {"errorCode": 0, "result": asked}

    def forbidden(self, request):
        return {"errorCode": 0, "result": self.forbidden_suffixes}

    def tag(self, request, repo, revision):
        if repo not in self.repos or revision not in self.repos[repo].tags:
            raise Refusal(404)
        return {"commit": {"sha": self.repos[repo].tags[revision]}}

    def at_ref(self, request, repo):
        (revision,) = parse_qs(urlsplit(request.path).query).get("ref", ["master"])
        return self.read(request, repo, revision)

    def tree(self, request, repo, revision):
        commit, files = self.read(request, repo, revision)
        tree = [{"path": n, "type": "blob", "sha": self.sha(n, files[n])} for n in files]
        return {"url": f"{self.url}/trees/{commit}", "tree": tree, "total_count": len(tree)}

    def sha(self, name, content):
        if is_large(name):
            oid, size = hashlib.sha256(content).hexdigest(), len(content)
            spec = "https://git-lfs.github.com/spec/v1"
            content = f"version {spec}\noid sha256:{oid}\nsize {size}".encode()
        return git_id(content)

    def describe(self, request, repo, name):
        commit, files = self.at_ref(request, repo)
        if (content := files.get(name)) is None:
            raise Refusal(404)
        sha = self.sha(name, content)
        return {"path": name, "sha": sha, "size": len(content), "last_commit_sha": commit}

    def media(self, request, repo, name):
        content = self.at_ref(request, repo)[1][name]
        if not is_large(name):
            return self.part(request, content)
        self.blobs[oid := hashlib.sha256(content).hexdigest()] = content
        return 302, b"", {"Location": f"{self.url}/cdn/{oid}"}

    def cdn(self, request, oid):
        return self.part(request, self.blobs[oid])

    def part(self, request, content):
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        return 206, content[first : last + 1], {}

    def preupload(self, request, repo):
        self.open(request, repo, write=True)
        return {"files": [f | {"lfs": is_large(f["path"])} for f in request.json()["files"]]}

    def upload_action(self, oid):
        grant = {"bosHost": self.url, "bucketName": "bucket", "key": oid, "accessKeyId": "id"}
        grant |= {"secretAccessKey": "key-SECRET", "sessionToken": "session-SECRET"}
        return super().upload_action(oid) | {"sts_token": grant}

    def storage(self, request, oid):
        """Baidu's object storage is left out, so the SDK falls back to a single PUT."""
        raise Refusal(400)

    def commit(self, request, repo):
        files = self.open(request, repo, write=True)
        entries = request.json()["files"]
        for entry in entries:  # as in Gitea, a change must name the content that it replaces
            held = files.get(name := entry["path"])
            sha = None if held is None else self.sha(name, held)
            if entry.get("sha") != sha or (entry["operation"] == "create") != (held is None):
                raise Refusal(422)
        self.commits.append({entry["path"] for entry in entries})
        for entry in entries:
            if entry["operation"] == "delete":
                del files[entry["path"]]
                continue
            content = base64.b64decode(entry["content"])
            if entry["lfsPointer"]:
                content = self.blobs[re.search(r"sha256:(\w+)", content.decode())[1]]
            files[entry["path"]] = content
        return 201, {}, {}


class HuggingFace(Hub):
    token = "hf_SECRET"
    role = "write"
    routes = {  # noqa: RUF012
        "GET /api/whoami-v2": "whoami",
        "POST /api/repos/create": "create",
        "POST /api/validate-yaml": "validate_card",
        f"GET /api/(?:models/|(?P<kind>datasets/)){REPO}(?:/revision/{REVISION})?": "describe",
        f"GET /api/(?:models/|(?P<kind>datasets/)){REPO}/tree/{REVISION}(?P<folder>/.+)?": "tree",
        f"POST /api/(?P<kind>datasets/){REPO}/paths-info/{REVISION}": "paths",
        f"POST /api/models/{REPO}/preupload/main": "preupload",
        f"POST /api/models/{REPO}/commit/main": "commit",
        f"(?:GET|HEAD) /(?P<kind>datasets/)?{REPO}/resolve/{REVISION}/(?P<name>.+)": "resolve",
    }

    def environment(self, cache):
        """The variables that point a new process at this hub, with its cache in that folder."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN_PATH": str(cache / "token"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "",
        }

    def validate_card(self, request):
        return {"errors": [], "warnings": []}

    def whoami(self, request):
        if request.token != self.token:
            raise Refusal(401)
        return {"name": OWNER, "auth": {"accessToken": {"role": self.role}}}

    def create(self, request):
        self.whoami(request)
        asked = request.json()
        if (name := f"{asked['organization']}/{asked['name']}") in self.repos:
            raise Refusal(409)
        private = asked.get("visibility") == "private" or asked.get("private", False)
        self.add(name, private=private and not self.forces_public)
        return {"url": f"{self.url}/{name}"}

    def describe(self, request, kind, repo, revision):
        commit, files = self.read(request, key := (kind or "") + repo, revision or "main")
        siblings = [{"rfilename": name} for name in files]
        return {"id": repo, "sha": commit, "private": self.repos[key].private, "siblings": siblings}

    def entries(self, request, kind, repo, revision):
        files = self.read(request, (kind or "") + repo, revision)[1]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        return [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders] + [
            {"type": "file", "path": n, "size": len(c), "oid": git_id(c)} for n, c in files.items()
        ]

    def tree(self, request, kind, repo, revision, folder):
        start, is_deep = (
            f"{folder[1:]}/" if folder else "",
            "recursive=true" in request.path.lower(),
        )
        inside = [
            e for e in self.entries(request, kind, repo, revision) if e["path"].startswith(start)
        ]
        if folder and not inside:
            raise Refusal(404, X_Error_Code="EntryNotFound")
        return [e for e in inside if is_deep or "/" not in e["path"].removeprefix(start)]

    def paths(self, request, kind, repo, revision):
        asked = parse_qs(request.body.decode()).get("paths", [])
        return [e for e in self.entries(request, kind, repo, revision) if e["path"] in asked]

    def preupload(self, request, repo):
        ignored = self.open(request, repo, write=True).get(".gitignore", b"").decode().split()
        files = request.json()["files"]
        for file in files:
            file["uploadMode"] = "lfs" if is_large(file["path"]) else "regular"
            file["shouldIgnore"] = file["path"] in ignored
        return {"files": files}

    def commit(self, request, repo):
        files = self.open(request, repo, write=True)
        header, *lines = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", head := self.repos[repo].head()) != head:
            raise Refusal(412)
        self.commits.append({line["value"]["path"] for line in lines})
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.blobs[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.repos[repo].head()
        return {"commitUrl": f"{self.url}/{repo}/commit/{commit}", "commitOid": commit}

    def resolve(self, request, kind, repo, revision, name):
        commit, files = self.read(request, (kind or "") + repo, revision)
        if (content := files.get(name)) is None:
            raise Refusal(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"ETag": f'"{git_id(content)}"', "X-Repo-Commit": commit}
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            return 206, content[int(part[1]) : int(part[2] or len(content)) + 1], headers
        return 200, content, headers
