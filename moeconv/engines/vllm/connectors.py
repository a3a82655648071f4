"""What vLLM's KV and encoder-cache connectors do with the model's path."""

import re

from moeconv.engines.kv_identity import PathUse

# compute_nixl_compatibility_hash
_HANDSHAKE = {"NixlConnector", "NixlPullConnector", "NixlPushConnector"}
# These keep to their own server, or never look at the path. Any other is taken for a store, as
# Mooncake's, LMCache and UMBP are.
_WITHOUT_PATH = {
    *("MultiConnector", "OffloadingConnector", "SimpleCPUOffloadConnector", "HiSparseConnector"),
    *("MooncakeConnector", "MooncakePullConnector", "MoRIIOConnector", "HF3FSKVConnector"),
    *("ExampleConnector", "ExampleHiddenStatesConnector", "ECExampleConnector"),
    *("DecodeBenchConnector", "PrefillBenchConnector"),
}
_NAME = re.compile(r"""\b(?:kv|ec)_connector["']?\s*[:=]\s*["'](\w+)""")


def path_use(configs: object) -> PathUse | None:
    """Of transfer configs in any form, JSON or the engine's objects, with nested connectors."""
    text = str(configs)
    names = set(_NAME.findall(text))
    if names - _HANDSHAKE - _WITHOUT_PATH or "secondary_tiers" in text:  # of OffloadingConnector
        return PathUse.KEYS
    return PathUse.HANDSHAKE if names & _HANDSHAKE else None
