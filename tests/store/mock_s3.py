"""Enough of S3 for a store, on loopback. It logs every request, and fails when told to."""

import hashlib
import re
import threading
import time
from collections import namedtuple
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

Request = namedtuple("Request", "method key headers time query")


class MockS3(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.objects, self.log, self.lock = {}, [], threading.Lock()
        #: Given a request, None or the status and code to refuse it with.
        self.fault = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client has hung up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_expect_100(self):
        self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return True

    def do_GET(self):
        url = urlsplit(self.path)
        key = unquote(url.path).split("/", 2)[2:]
        request = Request(self.command, "".join(key), self.headers, time.time(), url.query)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append(request)
        if fault := self.server.fault(request):
            return self.refuse(*fault)
        with self.server.lock:
            if "list-type" in url.query:
                return self.list(parse_qs(url.query).get("prefix", [""])[0])
            return getattr(self, self.command.lower())(request.key, body)

    do_PUT = do_DELETE = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())

    def tag(self, key):
        held = self.server.objects.get(key)
        return held and f'"{hashlib.md5(held[0]).hexdigest()}"'

    def get(self, key, _):
        if key not in self.server.objects:
            return self.refuse(404, "NoSuchKey")
        (content, written), status = self.server.objects[key], 200
        if span := self.headers.get("Range"):
            first, last = map(int, re.findall(r"\d+", span))
            if first >= len(content):
                return self.refuse(416, "InvalidRange")
            content, status = content[first : last + 1], 206
        modified = formatdate(written, usegmt=True)
        return self.answer(status, content, ETag=self.tag(key), Last_Modified=modified)

    def put(self, key, body):
        tag = self.tag(key)
        if self.headers.get("If-Match", tag) != tag or (tag and "If-None-Match" in self.headers):
            return self.refuse(412, "PreconditionFailed")
        self.server.objects[key] = body, time.time()
        return self.answer(200, ETag=self.tag(key))

    def delete(self, key, _):
        self.server.objects.pop(key, None)
        self.answer(204)

    def list(self, prefix):
        items = set()
        for key, (content, written) in self.server.objects.items():
            if key.startswith(prefix):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                items.add(
                    f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                    if slash
                    else f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
                    f"<LastModified>{formatdate(written, usegmt=True)}</LastModified></Contents>"
                )
        self.answer(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())

    def log_message(self, *_):
        pass
