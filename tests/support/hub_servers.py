"""Stand-ins for AI Studio and Hugging Face on loopback, written from their clients' source."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

OWNER = "me"
REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"
COMMIT = "c" * 40


def git_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".pdparams"))


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = True
    license: str | None = None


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
        """A repository with these files, or with a folder's."""
        if hasattr(files, "iterdir"):
            files = {path.name: path.read_bytes() for path in files.iterdir() if path.is_file()}
        self.repos[name] = Repo(dict(files), private)
        return self.repos[name].files

    def fail(self, pattern, times=1000):
        """Refuses the requests that match, in a reply that quotes the caller's token."""
        self.failures[pattern] = times

    def seen(self, pattern):
        return [line for line in self.requests if re.search(pattern, line)]

    def answer(self, request):
        line = f"{request.command} {unquote(urlsplit(request.path).path)}"
        self.requests.append(line)
        for pattern, times in self.failures.items():
            if times and re.search(pattern, line):
                self.failures[pattern] -= 1
                return self.failure(f"over quota for {request.token}")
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
        return 403, {"error": message}, {"Content-Type": "application/json"}

    def open(self, request, name, write=False):
        if (request.token or write) and request.token != self.token:
            raise Refusal(401)
        if name not in self.repos or (self.repos[name].private and not request.token):
            raise Refusal(404, X_Error_Code="RepoNotFound")
        return self.repos[name].files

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
        f"GET /api/v1/repos/{REPO}/tags/master": "tag",
        f"GET /api/v1/repos/{REPO}/git/trees/master": "tree",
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
        return 403, {"errorCode": 1, "errorMsg": message, "logId": "1"}, {}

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

    def tag(self, request, repo):
        raise Refusal(404)

    def tree(self, request, repo):
        files = self.open(request, repo)
        tree = [{"path": n, "type": "blob", "sha": self.sha(n, files[n])} for n in files]
        return {"url": f"{self.url}/trees/{COMMIT}", "tree": tree, "total_count": len(tree)}

    def sha(self, name, content):
        if is_large(name):
            oid, size = hashlib.sha256(content).hexdigest(), len(content)
            spec = "https://git-lfs.github.com/spec/v1"
            content = f"version {spec}\noid sha256:{oid}\nsize {size}".encode()
        return git_id(content)

    def describe(self, request, repo, name):
        if (content := self.open(request, repo).get(name)) is None:
            raise Refusal(404)
        sha = self.sha(name, content)
        return {"path": name, "sha": sha, "size": len(content), "last_commit_sha": COMMIT}

    def media(self, request, repo, name):
        content = self.open(request, repo)[name]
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
        for entry in request.json()["files"]:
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
        f"GET /api/models/{REPO}(?:/revision/main)?": "describe",
        f"GET /api/models/{REPO}/tree/main": "tree",
        f"POST /api/models/{REPO}/preupload/main": "preupload",
        f"POST /api/models/{REPO}/commit/main": "commit",
        rf"(?:GET|HEAD) /{REPO}/resolve/\w+/(?P<name>.+)": "resolve",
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

    def describe(self, request, repo):
        self.open(request, repo)
        return {"id": repo, "sha": COMMIT, "private": self.repos[repo].private}

    def tree(self, request, repo):
        files = self.open(request, repo).items()
        return [{"type": "file", "path": n, "size": len(c), "oid": git_id(c)} for n, c in files]

    def preupload(self, request, repo):
        ignored = self.open(request, repo, write=True).get(".gitignore", b"").decode().split()
        files = request.json()["files"]
        for file in files:
            file["uploadMode"] = "lfs" if is_large(file["path"]) else "regular"
            file["shouldIgnore"] = file["path"] in ignored
        return {"files": files}

    def commit(self, request, repo):
        files = self.open(request, repo, write=True)
        for line in map(json.loads, request.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.blobs[line["value"]["oid"]]
        return {"commitUrl": f"{self.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}

    def resolve(self, request, repo, name):
        if (content := self.open(request, repo).get(name)) is None:
            raise Refusal(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        return 200, content, {"ETag": f'"{git_id(content)}"', "X-Repo-Commit": COMMIT}
