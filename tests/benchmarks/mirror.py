"""A server on loopback that stands in for the data's publishers: git's own HTTP backend, and plain files."""

import os
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

AS_ON_GITHUB = ["-c", "uploadpack.allowFilter=true", "-c", "uploadpack.allowAnySHA1InWant=true"]


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path.startswith("/github.com/"):
            self.ask_git(b"")
        else:
            super().do_GET()

    def do_POST(self):
        if "Content-Length" in self.headers:
            self.ask_git(self.rfile.read(int(self.headers["Content-Length"])))
        else:
            self.ask_git(b"".join(iter(self.read_chunk, b"")))

    def read_chunk(self):
        chunk = self.rfile.read(int(self.rfile.readline(), 16))
        self.rfile.readline()
        return chunk

    def ask_git(self, body):
        path, _, query = self.path.partition("?")
        request = {
            "GIT_PROJECT_ROOT": self.directory,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        command = ["git", *AS_ON_GITHUB, "http-backend"]
        answer = subprocess.run(command, input=body, env=os.environ | request, capture_output=True).stdout
        status = answer.split()[1] if answer.startswith(b"Status:") else b"200"
        self.wfile.write(b"HTTP/1.0 " + status + b" -\r\n" + answer)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Serve `folder`, which holds HOST/PATH for each source. The server has `.url`, and the paths `.asked` for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
