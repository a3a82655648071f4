"""What vLLM settles before it has a loader, and would settle wrongly for shards."""

import functools
from pathlib import Path
from typing import Any

from moeconv.engines.loader.discovery import find_manifest


def read_headers_from_common() -> None:
    """vLLM looks in a folder's own files for an `lm_head` that is not tied, and for the dtype."""
    from vllm.transformers_utils import config

    read = config._read_safetensors_metadata_in_dir

    @functools.wraps(read)
    def read_common(local_dir: Path) -> Any:
        is_output = local_dir.is_dir() and find_manifest(str(local_dir), None)
        return read(local_dir / "common" if is_output else local_dir)

    config._read_safetensors_metadata_in_dir = read_common


def give_draft_the_revision() -> None:
    """A draft in the model's own repository would be taken from `main`, whatever --revision is."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_speculative_config

    @functools.wraps(create)
    def create_with_revision(self: Any, *arguments: Any, **options: Any) -> Any:
        given = self.speculative_config or {}
        drafts = given or self.spec_method or self.spec_model or self.spec_tokens
        own = (given.get("model") or self.spec_model) in (None, self.model)
        if self.load_format == "moeconv" and drafts and own and not given.get("revision"):
            self.speculative_config = given | {"revision": self.revision}
        return create(self, *arguments, **options)

    EngineArgs.create_speculative_config = create_with_revision
