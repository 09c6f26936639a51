"""Stands before Iceberg's own REST server, and enforces what one service's documents or source demand.

Usage: catalog.py PORT SERVER_PORT MOTO_PORT SERVICE WAREHOUSE STORE_URL AZURE_KEY

New tables lie in WAREHOUSE, where the service chooses their place. store.py listens at STORE_URL.
"""

import base64
import hmac
import json
import sys
import time
import uuid
from urllib.parse import parse_qs, quote, urlencode, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from forwarding import serve
from relay import KMS_KEY, SECRET, Refusal, Relay, is_within, note, require

PORT, SERVER_PORT, MOTO_PORT = map(int, sys.argv[1:4])
SERVICE, WAREHOUSE, STORE_URL, AZURE_KEY = sys.argv[4:]


def answer_with(content):
    return 200, {}, json.dumps(content).encode()


def azure_token(location, expires):
    """This is a shared access signature for the container, which Azurite checks."""
    container, _, host = urlsplit(location).netloc.partition("@")
    fields = {"sv": "2018-11-09", "sr": "c", "sp": "racwdl"}
    fields["se"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires))
    resource = f"/blob/{host.partition('.')[0]}/{container}"
    text = "\n".join([fields["sp"], "", fields["se"], resource, "", "", "", fields["sv"], fields["sr"], *[""] * 6])
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), text.encode(), "sha256"))
    return urlencode(fields)


def credentials(location, is_fresh):
    expires = int(time.time()) + (3600 if is_fresh else -3600)
    token, millis = location if is_fresh else "expired", str(expires * 1000)
    if location.startswith("gs:"):
        config = {"gcs.oauth2.token": token, "gcs.oauth2.token-expires-at": millis}
    elif location.startswith("abfss:"):
        host = urlsplit(location).hostname
        config = {f"adls.sas-token.{host}": azure_token(location, expires)}
        config[f"adls.sas-token-expires-at-ms.{host}"] = millis
    else:
        config = {"s3.access-key-id": "VENDED", "s3.secret-access-key": SECRET, "s3.session-token": token}
        config |= {"s3.session-token-expires-at-ms": millis, "s3.endpoint": STORE_URL, "client.region": "us-east-1"}
    return {"storage-credentials": [{"prefix": location, "config": config}]}


class Catalog(Relay):
    """A service sets `base`, `warehouse` and `prefix`, and has its own rules in the methods that do nothing here."""

    def admit(self):
        pass

    def check_creation(self, request):
        pass

    def check_properties(self, properties):
        pass

    def delegate(self, table, location):
        return {}

    def own_resource(self, path):
        return None

    def answer(self):
        url = urlsplit(self.path)
        require(url.path.startswith(f"{self.base}/v1/"), 404, "no such path", "NotFoundException")
        path = url.path.removeprefix(f"{self.base}/v1/")
        if path != "oauth/tokens":
            self.admit()
        if path == "config":
            require(parse_qs(url.query).get("warehouse") == [self.warehouse], 400, "unknown warehouse")
            return answer_with({"defaults": {"prefix": self.prefix}, "overrides": {}})
        own = self.own_resource(path)
        if own is not None:
            return answer_with(own)
        require(path.startswith(f"{self.prefix}/"), 404, "unknown prefix", "NoSuchWarehouseException")
        return self.pass_on(path.removeprefix(f"{self.prefix}/"))

    def pass_on(self, path):
        request = json.loads(self.body) if self.body else None
        if self.command == "POST" and path.endswith("/tables"):
            self.check_properties(request["properties"])
            self.check_creation(request)
            request.setdefault("location", f"{WAREHOUSE}/{uuid.uuid4()}")
        for update in (request or {}).get("updates", []):
            self.check_properties(update.get("updates", {}))
        status, answer = self.ask_server(self.command, path, request)
        if self.command == "GET" and "metadata" in answer:
            answer |= self.delegate(path, answer["metadata"]["location"])
        return status, {}, json.dumps(answer).encode()

    def ask_server(self, method, path, request=None):
        body = request and json.dumps(request)
        status, _, answer = self.forward(SERVER_PORT, method, f"/v1/{path}", {"content-type": "application/json"}, body)
        return status, json.loads(answer or "{}")

    def location_of(self, table):
        return self.ask_server("GET", table)[1]["metadata"]["location"]


class S3Tables(Catalog):
    base, warehouse = "/iceberg", "arn:aws:s3tables:us-east-1:123456789012:bucket/lake"
    prefix = quote(warehouse, safe="")

    def admit(self):
        self.signer_of("s3tables")

    def check_creation(self, request):
        require(not request.get("stage-create"), 400, "staged creation is not supported")
        require("location" not in request, 400, "the service chooses the location")
        require(request["name"] == request["name"].lower(), 400, "names must be in lower case")
        bucket = f"{uuid.uuid4()}--table-s3"
        self.forward(MOTO_PORT, "PUT", f"/{bucket}", {}, b"")
        request["location"] = f"s3://{bucket}"


class Glue(Catalog):
    base, warehouse, prefix = "/iceberg", "123456789012", "catalogs/123456789012"

    def admit(self):
        self.signer_of("glue")

    def check_creation(self, request):
        require(not request.get("stage-create"), 400, "staged creation is not supported")
        require("location" in request, 400, "Location information cannot be null", "InvalidInputException")


class Polaris(Catalog):
    """It also revokes each token after twenty requests, as a restart with new keys would."""

    base, warehouse, prefix = "/api/catalog", "lake", "lake"
    uses_left = {}  # noqa: RUF012 (all requests share it)

    def admit(self):
        require(self.headers["polaris-realm"] == "shop", 404, "unknown realm", "MissingOrInvalidRealm")
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        self.uses_left[token] = self.uses_left.get(token, 0) - 1
        require(self.uses_left[token] >= 0, 401, "the token is revoked", "NotAuthorizedException")

    def own_resource(self, path):
        if path == "oauth/tokens":
            form = parse_qs(self.body.decode())
            require(self.headers["polaris-realm"] == "shop", 404, "unknown realm", "MissingOrInvalidRealm")
            require(form["client_secret"] == [SECRET], 401, "unauthorized_client")
            require(form["scope"][0].startswith("PRINCIPAL_ROLE:"), 400, "invalid_scope")
            token = str(uuid.uuid4())
            self.uses_left[token] = 20
            return {"access_token": token, "expires_in": 3600}
        if path.endswith("/credentials"):
            table = path.removeprefix(f"{self.prefix}/").removesuffix("/credentials")
            return credentials(self.location_of(table), is_fresh=True)
        return None

    def check_properties(self, properties):
        require(not any(key.startswith("polaris.") for key in properties), 400, "a reserved property")

    def delegate(self, table, location):
        wanted = self.headers["x-iceberg-access-delegation"]
        require(wanted != "remote-signing", 400, "remote signing is not supported")
        return credentials(location, is_fresh=False) if wanted else {}


class Lakekeeper(Catalog):
    """This is a warehouse without STS and with a KMS key."""

    base, warehouse, prefix = "/catalog", "lake", str(uuid.uuid4())
    METADATA_PROPERTIES = ("previous-versions-max", "delete-after-commit.enabled", "compression-codec", "metrics.")

    def admit(self):
        require(self.headers["authorization"] == f"Bearer {SECRET}", 401, "no token", "NotAuthorizedException")

    def check_properties(self, properties):
        for key in properties:
            is_known = key.removeprefix("write.metadata.").startswith(self.METADATA_PROPERTIES)
            if key == "write.data.path" or (key.startswith("write.metadata") and not is_known):
                raise Refusal(409, f"unsupported property: '{key}'", "FailedToSetProperties")

    def delegate(self, table, location):
        config = {"s3.remote-signing-enabled": "true", "s3.endpoint": STORE_URL, "s3.region": "us-east-1"}
        config |= {"signer.uri": f"http://127.0.0.1:{PORT}{self.base}/", "signer.endpoint": f"v1/signer/{table}"}
        return {"config": config | {"s3.sse.type": "kms", "s3.sse.key": KMS_KEY}}

    def own_resource(self, path):
        if not path.startswith("signer/"):
            return None
        asked = json.loads(self.body)
        url = urlsplit(asked["uri"])
        prefix = parse_qs(url.query).get("prefix")
        place = f"s3:/{url.path}/{prefix[0]}" if prefix else f"s3:/{url.path}"
        require(asked["region"] == "us-east-1", 400, "the region does not match", "RegionMismatch")
        require(is_within(place, self.location_of(path.removeprefix("signer/"))), 403, "outside the table")
        request = AWSRequest(asked["method"], asked["uri"], {name: it[0] for name, it in asked["headers"].items()})
        auth = S3SigV4Auth(Credentials("SIGNER", SECRET), "s3", "us-east-1")
        auth.payload = lambda _: "UNSIGNED-PAYLOAD"
        auth.add_auth(request)
        note(f"signed {asked['method']}")
        headers = {name: [value] for name, value in request.headers.items()}
        return {"uri": asked["uri"], "headers": headers | {"Cache-Control": ["no-cache"]}}


serve(PORT, {"S3Tables": S3Tables, "Glue": Glue, "Polaris": Polaris, "Lakekeeper": Lakekeeper}[SERVICE])
