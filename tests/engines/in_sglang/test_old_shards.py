from tests.engines.harness import sglang_rank
from tests.engines.harness.old_shards import OldShardTests


class TestOldShards(OldShardTests):
    engine, rank = "sglang", sglang_rank
