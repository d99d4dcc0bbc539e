"""A table in Redis, which workers on several machines share."""

import itertools
import time
import uuid
import weakref
from typing import Any, Self

import numpy as np

from jsparse import _checks
from jsparse.cache import _redis_scripts as scripts
from jsparse.cache._store import Store, StoreError, check_dtype, check_table, parts

_DTYPES = ("float32", "float64")
_TIMEOUT_SECONDS = 30
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0


class RedisStore(Store):
    """Opens a table that `RedisStore.create` made. It needs jsparse's `redis` extra.

    Args:
      client: a `redis.Redis`, or the URL of a server, such as "redis://host:6379/0".
      name: the table's key.
      retries: how often to repeat a request whose connection fails or times out, with growing
        pauses, before raising `StoreError`. A repeated push is applied once.
    """

    def __init__(self, client: Any, name: str, *, retries: int = 3) -> None:
        self._server = _Server("RedisStore", client, name, retries)
        version, rows, dim, dtype, self._token = self._server.run(scripts.DESCRIBE)
        if version is None:
            raise ValueError(
                f"RedisStore: there is no table named {name!r}. Make it with RedisStore.create."
            )
        if version != b"%d" % scripts.FORMAT:
            raise ValueError(
                f"RedisStore: {name!r} is in format {version.decode(errors='replace')}, but this "
                f"jsparse reads format {scripts.FORMAT}. Use the release that wrote it."
            )
        self.shape, self.dtype = (int(rows), int(dim)), np.dtype(dtype.decode())
        self._row_bytes = self.shape[1] * self.dtype.itemsize

    @classmethod
    def create(
        cls,
        client: Any,
        name: str,
        table: Any = None,
        *,
        shape: Any = None,
        dtype: Any = None,
        exist_ok: bool = False,
        retries: int = 3,
    ) -> Self:
        """Makes a table, which appears whole or not at all, and opens it.

        Args:
          client: as for `RedisStore`.
          name: the table's key.
          table: the first values: a NumPy array or memory map, [rows, dim].
          shape: in place of `table`, (rows, dim) of zeros. A row takes no room until it is updated.
          dtype: float32 or float64. The default is that of `table`, or else float32.
          exist_ok: whether to open a table of this name, shape and dtype if there is one. Its rows
            are kept, so every worker can make the same call.
          retries: as for `RedisStore`.
        """
        op = "RedisStore.create"
        if (table is None) == (shape is None):
            raise TypeError(f"{op}: give either a table of first values or a shape, and not both.")
        if table is not None:
            check_table(op, table, (*_DTYPES, "float16", "bfloat16"))
            shape, dtype = table.shape, table.dtype if dtype is None else dtype
        rows, dim = _checks.as_shape(op, "shape", shape, minimum=1)
        if rows > 2**63:
            raise ValueError(f"{op}: {rows} rows do not fit int64 ids. Use at most 2**63.")
        dtype = np.dtype(np.float32 if dtype is None else dtype).newbyteorder("=")
        check_dtype(op, dtype, _DTYPES)

        server, token = _Server(op, client, name, retries), uuid.uuid4().hex
        if server.run(scripts.DESCRIBE)[0] is None:
            upload, uploaded = f"{name}:upload:{token}", 0 if table is None else rows
            for part in parts(uploaded, dim):
                ids, values = _packed(np.arange(part.start, part.stop)), _packed(table[part], dtype)
                server.run(scripts.UPLOAD, ids, values, dim * dtype.itemsize, keys=[upload])
            header = "format", scripts.FORMAT, "rows", rows, "dim", dim, "dtype", dtype.name
            server.run(scripts.PUBLISH, uploaded, *header, "token", token, keys=[name, upload])
            if server.run(scripts.DESCRIBE)[0] is None:
                raise ValueError(f"{op}: the key {name!r} holds other data. Choose another name.")

        store = cls(client, name, retries=retries)
        if store._token != token.encode() and not exist_ok:
            raise ValueError(f"{op}: {name!r} exists. To open it as it is, pass exist_ok=True.")
        if (store.shape, store.dtype) != ((rows, dim), dtype):
            raise ValueError(
                f"{op}: {name!r} exists as {_checks.describe(store)}, not {dtype}[{rows}, {dim}]. "
                "Choose another name."
            )
        return store

    def pull(
        self, ids: np.ndarray, versions: np.ndarray, bound: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        row = (self.dtype.newbyteorder("<"), self.shape[1:])
        layout = np.dtype([("position", "<i8"), ("version", "<i8"), ("row", row)])
        replies = [np.empty(0, layout)]
        for part in parts(len(ids), self.shape[1]):
            reply = self._run(scripts.PULL, ids[part], _packed(versions[part]), bound)
            replies.append(np.frombuffer(bytearray(reply), layout))
            replies[-1]["position"] += part.start
        stale = np.concatenate(replies)
        return stale["position"], stale["row"], stale["version"]

    def push(
        self, worker: str, sequence: int, ids: np.ndarray, deltas: np.ndarray, counts: np.ndarray
    ) -> None:
        lists = _packed(counts), _packed(deltas, self.dtype)
        self._run(scripts.PUSH, ids, *lists, self.dtype.char, worker, sequence)

    def _run(self, script: str, ids: np.ndarray, *arguments: Any) -> Any:
        return self._server.run(script, self._token, self._row_bytes, _packed(ids), *arguments)


def _packed(array: np.ndarray, dtype: Any = np.int64) -> bytes:
    return np.asarray(array, np.dtype(dtype).newbyteorder("<")).tobytes()


class _Server:
    """Runs scripts on one table, and retries them."""

    def __init__(self, op: str, client: Any, name: str, retries: int) -> None:
        try:
            import redis
        except ImportError as error:
            raise ImportError(f"{op} needs redis-py. Run `pip install redis`.") from error
        if not isinstance(name, str):
            raise TypeError(f"{op}: name must be a string, got {_checks.describe(name)}.")
        self._name, self._retries = name, _checks.as_size(op, "retries", retries)
        self._errors = redis.exceptions
        if isinstance(client, str):
            # Options in the URL win. Without timeouts, a silent server would hang the caller.
            client = redis.Redis.from_url(
                client, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
            )
            weakref.finalize(self, client.close).atexit = False  # caches flush at exit
        elif not isinstance(client, redis.Redis):
            raise TypeError(
                f"{op}: client must be a redis.Redis or a URL, got {_checks.describe(client)}."
            )
        self._client = client

    def run(self, script: str, *arguments: Any, keys: list[str] | None = None) -> Any:
        keys, errors = keys or [self._name], self._errors
        for attempt in itertools.count():
            try:
                # Replies are binary, even to a client that is set to decode them.
                return self._client.execute_command(
                    "EVAL", script, len(keys), *keys, *arguments, NEVER_DECODE=True
                )
            except (errors.ConnectionError, errors.TimeoutError) as error:
                if attempt == self._retries:
                    raise StoreError(f"Cannot reach Redis for {self._name!r}: {error}") from error
            except errors.RedisError as error:
                raise StoreError(f"Redis refused a request for {self._name!r}: {error}") from error
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 10), _LONGEST_PAUSE_SECONDS))
