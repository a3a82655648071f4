"""Finding a checkpoint by what the user typed."""

from moeconv.checkpoint.model import Location, is_hub_id
from moeconv.checkpoint.weights import UNREADABLE
from moeconv.errors import Refusal
from moeconv.io.paths import user_path
from moeconv.io.store import Folder, Store


def open_store(location: Location, revision: str | None = None) -> Store:
    """A folder if there is one of that name, or else a repository on the Hub."""
    if is_hub_id(location):
        from moeconv.hub.store import HubStore

        return HubStore(str(location), revision)
    path = user_path(location)
    if not path.is_dir():
        kind = f"{UNREADABLE.get(path.suffix.lower(), '')} file".lstrip()
        found = f"is a {kind}" if path.exists() else "does not exist"
        raise Refusal(f"{path} {found}. Give a folder of safetensors files, or a Hub id.")
    if revision:
        raise Refusal(f"--revision is for a Hub id, but {path} is a folder. Leave it out.")
    return Folder(path)
