"""The two calls of S3 that a fetch makes, served from a folder on loopback."""

import threading
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

URL = "s3://models/tiny"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-id", "AWS_SECRET_ACCESS_KEY": "test-secret"}


@contextmanager
def bucket(folder):
    """Serves the folder's files as URL. `downloads` names each file that was asked for."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            if f"Credential={CREDENTIALS['AWS_ACCESS_KEY_ID']}/" not in self.headers.get("Authorization", ""):
                self.answer(403, b"<Error><Code>InvalidAccessKeyId</Code></Error>")
            elif url.query:
                files = Path(folder).rglob("*") if parse_qs(url.query).get("prefix") == ["tiny/"] else []
                listed = (entry(each, each.relative_to(folder)) for each in files if each.is_file())
                self.answer(200, f"<ListBucketResult>{''.join(listed)}</ListBucketResult>".encode())
            else:
                downloads.append(url.path.removeprefix("/models/tiny/"))
                self.answer(200, Path(folder, downloads[-1]).read_bytes())

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield SimpleNamespace(endpoint=f"http://127.0.0.1:{server.server_port}", downloads=downloads)
        finally:
            server.shutdown()
            thread.join()


def entry(file, name):
    return (
        f"<Contents><Key>tiny/{name}</Key><Size>{file.stat().st_size}</Size>"
        f"<ETag>{sha256(file.read_bytes()).hexdigest()}</ETag>"
        "<LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
    )
