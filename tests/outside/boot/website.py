"""Runs in the guest: /opt/registry over HTTP and TLS. It notes each request in /root/requests."""

import functools
import ssl
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Noting(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        with open("/root/requests", "a") as notes:
            print(self.path, self.headers["Authorization"], file=notes)


handler = functools.partial(Noting, directory="/opt/registry")
plain, secure = (ThreadingHTTPServer(("127.0.0.1", port), handler) for port in (8080, 8443))
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/opt/website.pem")
secure.socket = context.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=plain.serve_forever).start()
secure.serve_forever()
