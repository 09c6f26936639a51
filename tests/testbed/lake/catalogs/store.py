"""Stands before moto's S3, and enforces the rules of S3, of S3 Tables and of Google Cloud Storage's XML API.

Usage: store.py PORT MOTO_PORT

A token from catalog.py is the folder that it opens. The first one for each table has expired, so it must be renewed.
A GET of /_service_account gives the key of the one service account that Google Cloud Storage admits.
"""

import base64
import json
import sys
from urllib.parse import parse_qs, unquote, urlsplit

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from forwarding import HOP_BY_HOP, serve
from relay import KMS_KEY, NODE_KEY, Relay, is_within, note, require

PORT, MOTO_PORT = map(int, sys.argv[1:])
ACCOUNT_KEY = rsa.generate_private_key(65537, 2048)


def service_account():
    formats = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = {"private_key": ACCOUNT_KEY.private_bytes(*formats).decode(), "private_key_id": "1"}
    return key | {"type": "service_account", "client_email": "tailrace@example.com"}


def is_from_service_account(token):
    signed, _, signature = token.rpartition(".")
    try:
        proof = base64.urlsafe_b64decode(f"{signature}==")
        ACCOUNT_KEY.public_key().verify(proof, signed.encode(), padding.PKCS1v15(), hashes.SHA256())
    except (InvalidSignature, ValueError):
        return False
    return True


class Store(Relay):
    def answer(self):
        if self.path == "/_service_account":
            return 200, {}, json.dumps(service_account()).encode()
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        bucket, _, key = unquote(url.path).strip("/").partition("/")
        if self.command == "HEAD" and not key:
            return 403, {}, b""
        place = f"{bucket}/{key or query.get('prefix', [''])[0]}"
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() not in HOP_BY_HOP}
        is_gcs = headers.get("authorization", "").startswith("Bearer ")
        if is_gcs:
            self.admit_to_gcs(place, headers)
        else:
            self.admit_to_s3(place, is_object=bool(key), query=query)
        note(f"{'multipart' if 'uploads' in query else self.command} {place}")
        headers["authorization"] = f"AWS4-HMAC-SHA256 Credential={NODE_KEY}/20000101/us-east-1/s3/aws4_request"
        path = url._replace(path=url.path.replace("%2F", "/")).geturl()
        return self.forward(MOTO_PORT, self.command, path, headers, self.body)

    def admit_to_gcs(self, place, headers):
        token = headers["authorization"].removeprefix("Bearer ")
        require(is_within(f"gs://{place}", token) or is_from_service_account(token), 401, "invalid credentials")
        # Only this header makes a write conditional there.
        if self.command == "PUT":
            headers.pop("if-none-match", None)
        if headers.get("x-goog-if-generation-match") == "0":
            headers["if-none-match"] = "*"

    def admit_to_s3(self, place, is_object, query):
        key = self.signer_of("s3")
        if key == "VENDED":
            token = self.headers.get("x-amz-security-token", "")
            require(is_within(f"s3://{place}", token), 403, "the token has expired, or is for another folder")
        if key == "SIGNER" and ("uploads" in query or (self.command == "PUT" and not query)):
            require(self.headers["x-amz-server-side-encryption-aws-kms-key-id"] == KMS_KEY, 403, "not encrypted")
        if place.partition("/")[0].endswith("--table-s3"):
            require(is_object and (self.command != "DELETE" or "uploadId" in query), 405, "not for a table's bucket")


serve(PORT, Store)
