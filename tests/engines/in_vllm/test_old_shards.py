from tests.engines.harness import vllm_rank
from tests.engines.harness.old_shards import OldShardTests


class TestOldShards(OldShardTests):
    engine, rank = "vllm", vllm_rank
