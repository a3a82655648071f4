"""A relay that lets GCS's client reach MinIO. It is no emulator: every answer is MinIO's.

It translates generations and a copy's source, as Google's XML API documents their headers, and
takes off the token. A generation here is the ETag as a number, so equal bytes have equal ones.
"""

from tests.bucket.relay import Handler, Relay


class GcsAdapter(Relay):
    def __init__(self, upstream_port):
        super().__init__(upstream_port)
        self.RequestHandlerClass = _Translating
        self.tokens = {}  # the last one, by the request's line


class _Translating(Handler):
    def parse_request(self):
        if not super().parse_request():
            return False
        self.server.tokens[self.requestline] = self.take("Authorization")
        if source := self.take("x-goog-copy-source"):
            self.headers["x-amz-copy-source"] = source
        if (generation := self.take("x-goog-if-generation-match")) == "0":
            self.headers["If-None-Match"] = "*"
        elif generation is not None:
            self.headers["If-Match"] = bytes.fromhex(f"{int(generation):x}").decode()
        return True

    def take(self, name):
        value = self.headers[name]
        del self.headers[name]
        return value

    def begin(self, request, status, headers):
        etags = [value.encode() for name, value in headers if name.lower() == "etag"]
        generations = [("x-goog-generation", int.from_bytes(etag)) for etag in etags]
        super().begin(request, status, headers + generations)
