"""A web server on loopback that breaks connections when told to."""

import hashlib
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest


class Server(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = Counter()  # bytes, by file
        self.breaks = 0
        self.break_after = None  # bytes of each response
        self.on_break = lambda: None
        self.has_ranges = self.has_tags = self.has_lengths = True
        self.is_down = False
        self.admits = lambda request: True


class Handler(BaseHTTPRequestHandler):
    """Serves the folder `site`, with index pages."""

    def do_GET(self):
        if self.server.is_down:
            return None
        if not self.server.admits(self):
            return self.answer(403)
        name = unquote(urlsplit(self.path).path)
        if (path := Path("site" + name)).is_file():
            content = path.read_bytes()
            tag = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'} if self.server.has_tags else {}
            kind = {"Content-Type": "text/html"} if "page" in name else {}
            return self.send_file(name[1:], content, tag | kind)
        if not path.is_dir():
            return self.answer(404)
        if not name.endswith("/"):
            return self.answer(301, {"Location": f"{name}/"})
        links = ["../", "?C=N;O=D", *(quote(x.name) + "/" * x.is_dir() for x in path.iterdir())]
        page = "<html>" + "".join(f'<a href="{link}">link</a>' for link in links)
        return self.answer(200, {"Content-Type": "text/html"}, page.encode())

    do_HEAD = do_GET

    def send_file(self, name, content, headers):
        server, status = self.server, 200
        if server.has_ranges and (
            part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        ):
            start, end = int(part[1]), min(int(part[2] or len(content)), len(content) - 1)
            if start > end:
                return self.answer(416)
            headers = headers | {"Content-Range": f"bytes {start}-{end}/{len(content)}"}
            content, status = content[start : end + 1], 206
        headers = headers | {"Content-Length": len(content) if server.has_lengths else None}
        if self.command == "GET" and self.headers["Range"] != "bytes=0-0":
            if server.break_after is not None and len(content) > server.break_after:
                content = content[: server.break_after]
                server.breaks += 1
                server.on_break()
            server.sent[name] += len(content)
        return self.answer(status, headers, content)

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            if value is not None:
                self.send_header(name, value)
        with suppress(ConnectionError):  # a reader that seeks hangs up
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_site():
    Path("site").mkdir()
    with Server(Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            yield server
        finally:
            server.shutdown()
