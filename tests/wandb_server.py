"""A fake W&B server on loopback. It stores what it receives, so that tests can detect duplicate and missing data."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "0123456789abcdef0123456789abcdef01234567"


class RequestError(Exception):
    """Its arguments are an HTTP status and a message."""


class WandbServer(ThreadingHTTPServer):
    """Each method with a CamelCase name resolves the GraphQL operation of that name."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": API_KEY}
        self.mode = "respond"  # or "reject", or "hang"
        self.runs, self.views, self.sweeps, self.artifacts, self.uploads = {}, {}, [], {}, {}
        self.sweep_states = {}
        self.request_bodies = []
        self.unknown_requests = []
        self.stop_requests = set()
        self.deleted_ids = set()
        self.deleted_status = 410
        self.rejected_run_suffixes = ()
        self.rejects_sweeps = False
        self.transient_failure_counts = {}  # by run id, the number of further requests to reject
        self.error_statuses = {}  # by operation name
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def delete_id(self, name):
        """Delete a run or a sweep, as its web page does. The id is never accepted again."""
        self.deleted_ids.add(name)
        self.runs.pop(name, None)

    def make_project(self, entity, name):
        return {"id": "p", "name": name, "entity": {"id": "e", "name": entity}}

    def Viewer(self, _):
        teams = {"edges": []}
        return {"viewer": {"id": "u", "entity": "lab", "username": "lab", "flags": "{}", "teams": teams}}

    GetViewer = GetDefaultEntity = Viewer

    def ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    ServerFeatures = ServerFeaturesQuery  # the name that wandb-workspaces uses

    def ServerInfo(self, _):
        return {"serverInfo": {"cliVersionInfo": {}, "latestLocalVersionInfo": None}}

    def UpsertBucket(self, variables):
        name = variables["name"] or variables["id"]
        if name in self.deleted_ids:
            raise RequestError(self.deleted_status, f"run {name} was previously created and deleted; try a new run id")
        if variables.get("sweep") in self.deleted_ids:
            raise RequestError(404, "could not find sweep; it may have been deleted")
        if self.transient_failure_counts.get(name):
            self.transient_failure_counts[name] -= 1
            raise RequestError(403, "permission denied")
        if (variables.get("displayName") or "").endswith(self.rejected_run_suffixes):
            raise RequestError(400, "this run is not acceptable")
        run = self.runs.setdefault(name, {"history": [], "summary": {}, "tags": [], "open": True})
        run |= {key: value for key, value in variables.items() if value is not None and key != "id"}
        bucket = {
            "id": name,
            "name": name,
            "displayName": run.get("displayName"),
            "config": run.get("config"),
            "sweepName": run.get("sweep"),
            "project": self.make_project(run.get("entity") or "lab", run["project"]),
            "historyLineCount": len(run["history"]),
        }
        return {"upsertBucket": {"bucket": bucket, "inserted": True, "serverSettings": {"serverMessages": []}}}

    def RunResumeStatus(self, variables):
        run = self.runs.get(variables["name"])
        if run:
            run["open"] = True
        bucket = run and {
            "id": variables["name"],
            "name": variables["name"],
            "displayName": run.get("displayName"),
            "summaryMetrics": json.dumps(run["summary"]),
            "logLineCount": 0,
            "historyLineCount": len(run["history"]),
            "eventsLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
            "eventsTail": "[]",
            "config": run.get("config", "{}"),
            "tags": run["tags"],
            "wandbConfig": '{"t": 1}',
        }
        return {"model": {**self.make_project("lab", variables["project"]), "bucket": bucket}}

    def RunStoppedStatus(self, variables):
        return {"project": {"run": {"stopped": variables["runId"] in self.stop_requests}}}

    def CreateRunFiles(self, variables):
        files = [
            {"name": name, "uploadUrl": f"{self.url}/upload/{variables['run']}/{name}"} for name in variables["files"]
        ]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def UpsertSweep(self, variables):
        if variables.get("state"):
            self.sweep_states[variables["id"]] = variables["state"]
            return {"upsertSweep": {"sweep": {"name": variables["id"]}}}
        if self.rejects_sweeps:
            raise RequestError(403, "a service account cannot create a sweep")
        self.sweeps.append(variables)
        self.sweep_states[f"sweep{len(self.sweeps)}"] = "PENDING"
        sweep = {
            "name": f"sweep{len(self.sweeps)}",
            "project": self.make_project(variables["entityName"], variables["projectName"]),
        }
        return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}

    def GetSweep(self, variables):
        name = variables.get("sweep") or variables["name"]
        sweep = {"id": name, "name": name, "state": self.sweep_states[name], "config": "{}", "runs": {"edges": []}}
        return {"project": {"sweep": None if name in self.deleted_ids else sweep}}

    SweepWithRuns = GetSweepLegacy = GetSweep

    def UpsertView2(self, variables):
        key = variables.get("id") or f"view{len(self.views)}"
        self.views[key] = variables | {"id": key, "updatedAt": "2030-01-01T00:00:00"}
        return {"upsertView": {"view": self.views[key], "inserted": not variables.get("id")}}

    def View(self, variables):
        views = [view for view in self.views.values() if view["name"] == variables["viewName"]]
        return {"project": {"allViews": {"edges": [{"node": view} for view in views]}}}

    def CreateArtifact(self, variables):
        variables = variables.get("input", variables)
        stored = self.artifacts.setdefault(variables["digest"], variables | {"state": "PENDING"})
        artifact = {"id": variables["digest"], "state": stored["state"], "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def CreateArtifactManifest(self, _):
        file = {"uploadUrl": f"{self.url}/upload/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}

    def CreateArtifactFiles(self, variables):
        def make_node(name):
            return {"uploadUrl": f"{self.url}/upload/artifact/{name}", "uploadHeaders": [], "artifact": {"id": "a"}}

        edges = [{"node": make_node(file["name"])} for file in variables["input"]["artifactFiles"]]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, variables):
        self.artifacts[variables["artifactID"]]["state"] = "COMMITTED"
        return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": variables["artifactID"]}}}

    def ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def ArtifactByID(self, variables):
        stored = self.artifacts[variables["id"]]
        project = {"internalId": "p", **self.make_project("lab", stored["projectName"])}
        artifact = dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"]) | {
            "id": variables["id"],
            "digest": stored["digest"],
            "state": stored["state"],
            "artifactSequence": {"name": stored["artifactCollectionName"], "project": project},
            "artifactType": {"name": stored["artifactTypeName"]},
            "versionIndex": 0,
            "ttlDurationSeconds": -1,
            "ttlIsInherited": False,
            "tags": [],
            "size": 1,
            "fileCount": 1,
            "createdAt": "2030-01-01T00:00:00",
        }
        return {"artifact": artifact}

    def handle_graphql(self, request):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        if operation in self.error_statuses:
            raise RequestError(self.error_statuses[operation], "something went wrong")
        if not hasattr(self, operation):
            self.unknown_requests.append(request)
            return {"errors": [{"message": f"unknown operation {operation}"}]}
        return {"data": getattr(self, operation)(request.get("variables") or {})}

    def handle_file_stream(self, name, request):
        run, files = self.runs[name], request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"] += map(json.loads, history["content"])  # ignores the offset, to expose duplicates
        if summary := files.get("wandb-summary.json"):
            run["summary"] = json.loads(summary["content"][-1])
        if request.get("complete"):
            run |= {"open": False, "exitcode": request["exitcode"]}
        return {"exitcode": None, "limits": {}, "stopped": name in self.stop_requests}


class RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if server.mode == "hang":
            server.closing.wait()
            return
        with server.lock:
            server.request_bodies.append(body)
            if server.mode == "reject":
                status, response = 401, {"errors": [{"message": "permission denied"}]}
            elif self.command == "PUT":
                status, response, server.uploads[self.path.removeprefix("/upload/")] = 200, {}, body
            elif self.path.endswith("/file_stream"):
                status, response = 200, server.handle_file_stream(self.path.split("/")[-2], json.loads(body))
            elif self.path == "/graphql":
                try:
                    status, response = 200, server.handle_graphql(json.loads(body))
                except RequestError as error:
                    status, response = error.args[0], {"errors": [{"message": error.args[1]}]}
            else:
                status, response = 404, {}
                server.unknown_requests.append(self.path)
        content = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST
