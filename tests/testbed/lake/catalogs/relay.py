"""What the stand-ins for catalogs and stores share: each checks a request, and passes it to a server on loopback."""

import json
import os
import sys
from urllib.parse import unquote

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from forwarding import Forwarder

NODE_KEY, SECRET = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
KMS_KEY = "arn:aws:kms:us-east-1:123456789012:key/lake"


class Refusal(Exception):
    def __init__(self, status, message, kind="BadRequestException"):
        self.status, self.message, self.kind = status, message, kind


def require(holds, *refusal):
    if not holds:
        raise Refusal(*refusal)


def note(line):
    """Tests read these lines in the log."""
    sys.stderr.write(f"{line}\n")


def is_within(location, folder):
    return unquote(location).startswith(f"{folder}/")


class Relay(Forwarder):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            status, headers, body = self.answer()
        except Refusal as refusal:
            note(f"refused {self.command} {self.path}: {refusal.message}")
            error = {"message": refusal.message, "type": refusal.kind, "code": refusal.status}
            status, headers, body = refusal.status, {}, json.dumps({"error": error}).encode()
        self.reply(status, headers, body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

    def signer_of(self, service):
        """AWS's own library checks the signature. This returns the id of its key."""
        fields = self.headers.get("authorization", "").partition(" ")[2].split(",")
        parts = dict(field.strip().split("=", 1) for field in fields if "=" in field)
        names = parts.get("SignedHeaders", "host").split(";")
        require(all(it.lower() in names for it in self.headers if it.lower().startswith("x-amz-")), 403, "unsigned")
        url = f"http://{self.headers['host']}{self.path}"
        request = AWSRequest(self.command, url, {name: self.headers[name] for name in names}, self.body)
        request.context["timestamp"] = self.headers.get("x-amz-date", "")
        key = parts.get("Credential", "").partition("/")[0]
        auth = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(key, SECRET), service, "us-east-1")
        expected = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
        require(parts.get("Signature") == expected, 403, "the signature does not match")
        return key
