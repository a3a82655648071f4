"""The requests that moeconv makes of a bucket."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import obstore

from moeconv.errors import MoeconvError, Refusal, Unavailable
from moeconv.io import limits
from moeconv.stores.bucket.clouds import CLOUDS
from moeconv.stores.bucket.failures import Absent, Conflict, failure, is_panic, is_unanswered
from moeconv.stores.paths import Location, split_bucket_url

T = TypeVar("T")

PART_BYTES = 2**23
_PARTS_AT_ONCE = 4  # of each upload
_MOST_PARTS = 10_000  # S3's limit
_COPY_SECONDS = 3600
_MOST_OBJECTS = 10**6
_RETRIES = 10
_RETRY_STALLS = 9  # how long retries go on: a signature may last only five minutes
_TIMEOUT = "MOECONV_BUCKET_TIMEOUT"

_users: set[int] = set()  # the process that started obstore's threads, which a fork does not copy


class Object(NamedTuple):
    size: int
    etag: str
    generation: str | None = None  # which GCS wants for a conditional put; a listing has none
    at: str | None = None  # where `read_into` finds it, if not under its name

    @property
    def version(self) -> str:
        """Azure quotes an ETag in a header, and not in a listing."""
        return f"{self.etag.strip(chr(34))} {self.size}"


def stall_seconds() -> float:
    """A read that is silent for this long is sent again. The other limits are multiples of it."""
    text = os.environ.get(_TIMEOUT) or "30"
    if not (text.replace(".", "", 1).isdecimal() and 0.01 <= float(text) <= 3600):
        raise Refusal(f"{_TIMEOUT} must be a number of seconds, up to 3600.", code="bad_option")
    return float(text)


class Bucket:
    """The objects under one prefix, by their names there. It is for any thread.

    A pickle holds only the URL: each process takes credentials from its own environment.
    """

    def __init__(self, location: Location, *, retries: int = _RETRIES) -> None:
        scheme, self._name, path = split_bucket_url(location)
        self.url = f"{scheme}://{self._name}/{path}".rstrip("/")
        self._cloud, self._prefix, self._retries = CLOUDS[scheme], path and f"{path}/", retries
        self._clients: dict[bool, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.url,)

    def listing(self) -> dict[str, Object]:
        def request(client: Any, key: str) -> dict[str, Object]:
            pages = obstore.list(client, key or None, chunk_size=1000)
            found = islice((meta for page in pages for meta in page), _MOST_OBJECTS + 1)
            return {meta["path"][len(key) :]: _object(meta) for meta in found}

        objects = self._ask("list", "", request)
        if len(objects) > _MOST_OBJECTS:
            raise Refusal(
                f"{self.url} holds over {_MOST_OBJECTS:,} objects.",
                "Give the prefix of one model.",
                code="over_limit",
            )
        # Consoles and mounts mark a folder with an empty object.
        folders = {""} | {n[:i] for n in objects for i, c in enumerate(n) if c == "/"}
        return {name: found for name, found in objects.items() if name not in folders}

    def head(self, name: str) -> Object:
        return _object(self._ask("read", name, obstore.head))

    def get(self, name: str) -> tuple[bytes, Object] | None:
        """A small object, as it is now."""

        def request(client: Any, key: str) -> tuple[bytes, Object]:
            answer = obstore.get(client, key)
            if (found := _object(answer.meta)).size > limits.JSON_BYTES:
                raise Refusal(
                    f"{self.url}/{name} has {found.size:,} bytes: too many.", code="over_limit"
                )
            return bytes(answer.bytes()), found

        try:
            return self._ask("read", name, request)
        except Absent:
            return None

    def read_into(self, name: str, seen: Object, offset: int, buffer: np.ndarray) -> None:
        """One request, for exactly these bytes of the version that was seen."""
        assert buffer.flags.c_contiguous
        into = buffer.reshape(-1).view(np.uint8)

        def request(client: Any, key: str) -> None:
            options: Any = {"range": (offset, offset + len(into)), "if_match": seen.etag or None}
            answer, done = obstore.get(client, key, options=options), 0
            if _object(answer.meta).version != seen.version:  # a server may ignore If-Match
                raise Conflict(name)
            for piece in answer.stream(2**20):
                into[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
                done += len(piece)
            if done != len(into):
                raise EOFError("its answer was cut short")

        try:
            self._ask("read", seen.at or name, request)
        except (Absent, Conflict):
            raise Refusal(
                f"{self.url}/{name} was replaced or deleted while it was being read.",
                "Wait until nothing writes there, and run the same command again.",
                code="source_changed",
            ) from None

    def put(self, name: str, data: bytes) -> Object:
        return self._put(name, data, "overwrite")

    def put_if(self, name: str, data: bytes, seen: Object | None) -> Object | None:
        """Only over the version that `get` gave, or only if there is none. None if it was not."""
        mode = {"e_tag": seen.etag, "version": seen.generation or ""} if seen else "create"
        try:
            return self._put(name, data, mode)
        except (Absent, Conflict):
            # A put whose answer was lost is sent again, and then meets itself.
            now = self.get(name)
            return now[1] if now and now[0] == data else None

    def _put(self, name: str, data: bytes, mode: Any) -> Object:
        def request(client: Any, key: str) -> Any:
            return obstore.put(client, key, data, mode=mode, use_multipart=False)

        retried = request if mode == "overwrite" else partial(self._until_answered, request)
        return _object({"size": len(data), **self._ask("write", name, retried)})

    def upload(self, name: str, pieces: Iterable[bytes], size: int) -> Object:
        """In parts. It appears only if `pieces` ends without an error, which aborts the upload."""
        raised: list[BaseException] = []

        def until_error() -> Iterator[bytes]:
            # obstore calls this within a request, where the same thread can make no other.
            try:
                with ThreadPoolExecutor(1, thread_name_prefix="moeconv") as pool:
                    rest = iter(pieces)
                    yield from iter(lambda: pool.submit(next, rest, None).result(), None)
            except BaseException as error:  # obstore would wrap it
                raised.append(error)
                raise

        def request(client: Any, key: str) -> Any:
            part = max(PART_BYTES, -(-size // _MOST_PARTS))
            options: Any = {"chunk_size": part, "max_concurrency": _PARTS_AT_ONCE}
            return obstore.put(client, key, until_error(), use_multipart=True, **options)

        try:
            self._ask("write", name, request)
        except MoeconvError as error:
            raise (raised[0] if raised else error) from None
        return self.head(name)  # GCS does not promise that the answer's ETag is the object's

    def copy(self, source: str, name: str, size: int) -> None:
        """On the server's side."""

        def request(client: Any, key: str) -> None:
            self._cloud.copy(client, self._name, self._prefix + source, key, size)

        self._ask("write", name, request)
        deadline = time.monotonic() + _COPY_SECONDS
        while self.head(name).size != size:  # Azure may answer first, and leave it empty till then
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"The server has not finished its copy to {self.url}/{name}.",
                    "Run the same command again.",
                    code="bucket_unavailable",
                )
            time.sleep(1)

    def delete(self, names: Iterable[str]) -> None:
        """One at a time, since a bulk delete stops at an object that is already gone."""

        def delete(name: str) -> None:
            with suppress(Absent):
                self._ask("delete", name, partial(self._until_answered, obstore.delete))

        with ThreadPoolExecutor(64, thread_name_prefix="moeconv") as pool:
            list(pool.map(delete, names))

    def abort_uploads(self, names: Collection[str]) -> None:
        """The open multipart uploads of these names, whoever began them."""
        if not names:
            return
        try:
            self._cloud.abort_uploads(self._name, [self._prefix + name for name in names])
        except Exception as error:
            problem = failure(error, "abort the open uploads of", self.url, self._cloud.settings)
        else:
            return
        raise problem

    def _until_answered(self, request: Callable[[Any, str], T], client: Any, key: str) -> T:
        """obstore sends no conditional put or delete again after a reset or a stall."""
        stall, start = stall_seconds(), time.monotonic()
        for attempt in range(self._retries):
            try:
                return request(client, key)
            except Exception as error:
                if not is_unanswered(error) or time.monotonic() - start > _RETRY_STALLS * stall:
                    raise
            time.sleep(min(stall / 300 * 2**attempt, stall / 2))
        return request(client, key)

    def _ask(self, action: str, name: str, request: Callable[[Any, str], T]) -> T:
        try:
            return request(self._client(action == "write"), self._prefix + name)
        except MoeconvError:
            raise
        except BaseException as error:
            if not (isinstance(error, Exception) or is_panic(error)):
                raise
            url = f"{self.url}/{name}".rstrip("/")
            problem = failure(error, action, url, self._cloud.settings)
        raise problem  # out here, it does not keep the client's error as its context

    def _client(self, writes: bool) -> Any:
        _users.add(os.getpid())
        if len(_users) > 1:
            raise Unavailable(
                f"{self.url} cannot be used in a fork of a process that has used a bucket.",
                "Start processes with `spawn`: in vLLM, set VLLM_WORKER_MULTIPROC_METHOD=spawn.",
                code="bucket_unavailable",
            )
        with self._lock:
            if writes not in self._clients:
                stall = timedelta(seconds=stall_seconds())
                self._clients[writes] = self._cloud.open(
                    self._name,
                    client_options={
                        "allow_http": True,  # if the endpoint says so
                        "read_timeout": stall * (4 if writes else 1),  # it includes sending a part
                        "timeout": timedelta(hours=1),
                    },
                    retry_config={
                        "max_retries": self._retries,
                        "retry_timeout": _RETRY_STALLS * stall,
                        "backoff": {"init_backoff": stall / 300, "max_backoff": stall / 2},
                    },
                )
            return self._clients[writes]


def _object(meta: Any) -> Object:
    return Object(meta["size"], meta["e_tag"] or "", meta["version"])
