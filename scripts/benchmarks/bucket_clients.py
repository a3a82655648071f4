"""The processes that bucket.py times. Those that load first wait for their input to end."""

import sys
from concurrent.futures import ThreadPoolExecutor

import obstore

from tests.bucket.objects import client


def copy(source: str, destination: str) -> None:
    """Eight objects at once, each uploaded in parts as it arrives."""
    origin, to = client(source), client(destination)

    def one(name: str) -> None:
        with obstore.open_writer(to, name, buffer_size=2**23) as writer:
            for piece in obstore.get(origin, name).stream(2**20):
                writer.write(piece)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(one, _names(source)))


def rank(out: str, number: str) -> None:
    """What an engine's loader fetches: common/, once for the node, and then its own layers."""
    from moeconv.serve.discovery import open_shards
    from moeconv.serve.load import load_rank
    from moeconv.serve.shared_check import fetch_shared

    _wait()
    fetch_shared(open_shards(out, None))
    load_rank(out, int(number)).load()
    print("loaded", flush=True)


def streamer(source: str) -> None:
    """As vLLM's `runai_safetensors_weights_iterator`, at its best: once for the whole node.

    By default every rank reads every byte. With `distributed`, a node's ranks share them out.
    """
    from runai_model_streamer import SafetensorsStreamer

    _wait()
    files = sorted(f"{source}/{name}" for name in _names(source) if name.endswith(".safetensors"))
    with SafetensorsStreamer() as reader:
        reader.stream_files(files, device="cpu", is_distributed=False, owned=True)
        assert sum(tensor.nbytes for _, tensor in reader.get_tensors())
    print("loaded", flush=True)


def _names(url: str) -> list[str]:
    return [meta["path"] for meta in obstore.list(client(url)).collect()]


def _wait() -> None:
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    {"copy": copy, "rank": rank, "streamer": streamer}[sys.argv[1]](*sys.argv[2:])
