"""Looking at a source whose every read is a request, be it a checkpoint or shards."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from moeconv.convert.shard_store import ShardStore
from moeconv.errors import Refusal
from moeconv.io.ranges import Recorder, Sampled, Span
from moeconv.stores.store import Store

T = TypeVar("T")


def files_of(store: Store) -> Any:
    """The store that the bytes really come from."""
    return store.origin if isinstance(store, ShardStore) else store


def through(store: Store, files: Any) -> Store:
    """The same source, read through a view of `files_of(store)`."""
    return store.over(files) if isinstance(store, ShardStore) else files


def spans_read(store: Store, look: Callable[[Store], object]) -> set[Span]:
    """What `look` reads of `files_of(store)` if it finds nothing amiss. Nothing is fetched."""
    recorder = Recorder(files_of(store))
    with suppress(Refusal):
        look(through(store, recorder))
    return recorder.spans


def at_once(store: Store, look: Callable[[Store], T]) -> T:
    """`look(store)`, with its many small reads fetched side by side."""
    if not store.streamed:
        return look(store)
    return look(through(store, Sampled(files_of(store), spans_read(store, look), {})))
