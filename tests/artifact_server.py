"""A stand-in W&B server that also serves one artifact, `dataset:latest`."""

import base64
import hashlib
import json

from wandb_server import RequestHandler, WandbServer

DATASET_CONTENT = b"0.25"


class DownloadHandler(RequestHandler):
    def do_GET(self):
        digest = base64.b64encode(hashlib.md5(DATASET_CONTENT).digest()).decode()
        manifest = {
            "version": 1,
            "storagePolicy": "wandb-storage-policy-v1",
            "storagePolicyConfig": {},
            "contents": {"offset.txt": {"digest": digest, "size": len(DATASET_CONTENT)}},
        }
        content = json.dumps(manifest).encode() if self.path == "/manifest" else DATASET_CONTENT
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


class ArtifactServer(WandbServer):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = DownloadHandler
        self.artifact_users = set()

    def ArtifactMembershipByName(self, variables):
        project = {"id": "p", "internalId": "p", "name": variables["project"], "entity": {"name": variables["entity"]}}
        collection = {"__typename": "ArtifactSequence", "name": "dataset", "project": project}
        common = {"versionIndex": 0, "aliases": [], "createdAt": "2030-01-01T00:00:00"}
        artifact = dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"]) | {
            **common,
            "id": "dataset",
            "digest": "dataset",
            "state": "COMMITTED",
            "artifactSequence": collection,
            "artifactType": {"name": "dataset"},
            "ttlDurationSeconds": -1,
            "ttlIsInherited": False,
            "tags": [],
            "size": len(DATASET_CONTENT),
            "fileCount": 1,
        }
        membership = {**common, "id": "m", "artifactCollection": collection, "artifact": artifact}
        return {"project": {"artifactCollectionMembership": membership}}

    def FetchArtifactManifest(self, _):
        return {"artifact": {"currentManifest": {"file": {"directUrl": f"{self.url}/manifest"}}}}

    def GetArtifactMembershipFileUrls(self, _):
        files = {
            "pageInfo": {"hasNextPage": False, "endCursor": None},
            "edges": [{"node": {"name": "offset.txt", "directUrl": f"{self.url}/offset.txt"}}],
        }
        return {
            "project": {
                "artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
            }
        }

    def UseArtifact(self, variables):
        self.artifact_users.add(variables["runName"])
        return {"useArtifact": {"artifact": {"id": "dataset"}}}
