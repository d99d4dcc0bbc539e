"""A Redis server of the tests' own, and a proxy to it that drops connections."""

import contextlib
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import unittest

HOST = "127.0.0.1"


class RedisServer(contextlib.AbstractContextManager):
    """It can be stopped and started again, and keeps what it was told to save."""

    def __init__(self):
        if shutil.which("redis-server") is None:
            raise unittest.SkipTest("redis-server is not installed")
        try:
            import redis
        except ImportError:
            raise unittest.SkipTest("redis-py is not installed") from None
        self._folder = tempfile.TemporaryDirectory()
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        options = f"--bind {HOST} --port {self.port} --appendonly no --dir".split()
        self._process = subprocess.Popen(
            ["redis-server", *options, self._folder.name, "--save", ""],
            stdout=subprocess.PIPE,
            text=True,
        )
        # Its own word, so that nothing else that has taken the port is mistaken for it.
        if not any("Ready to accept connections" in line for line in self._process.stdout):
            raise RuntimeError("redis-server did not start")

    def stop(self):
        self._process.kill()
        self._process.communicate()

    def __exit__(self, *_):
        self.client.close()
        self.stop()
        self._folder.cleanup()


class Proxy(contextlib.AbstractContextManager):
    """Forwards one connection at a time to a `RedisServer`.

    Attributes:
      faults: what happens to the next pushes. "request" cuts one off half way, and "reply" lets
        the server apply it and then hangs up. Bytes are sent back in the server's place.
      requests: the number of scripts that it has seen.
    """

    def __init__(self, server):
        self.faults, self.requests = [], 0
        self._target, self._is_open = server.port, True
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}"
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def _readable(self, *sockets):
        while self._is_open:
            if ready := select.select(sockets, [], [], 0.02)[0]:
                return ready[0]
        return None

    def _serve(self):
        while self._readable(self._listener):
            with (
                self._listener.accept()[0] as client,
                socket.create_connection((HOST, self._target)) as server,
                contextlib.suppress(ConnectionError),
            ):
                self._forward(client, server)

    def _forward(self, client, server):
        fault = None
        while (source := self._readable(client, server)) and (data := source.recv(1 << 16)):
            if source is server and fault == "reply":
                return
            if source is client:
                self.requests += data.count(b"\r\nEVAL\r\n")
                if b"HSET" in data and self.faults:
                    fault = self.faults.pop(0)
                if isinstance(fault, bytes):
                    client.sendall(fault)
                    fault = None
                    continue
                if fault == "request":
                    server.sendall(data[: len(data) // 2])
                    return
            (server if source is client else client).sendall(data)

    def __exit__(self, *_):
        self._is_open = False
        self._thread.join()
        self._listener.close()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.005)
