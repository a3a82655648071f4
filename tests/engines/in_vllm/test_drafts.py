from tests.engines.harness import vllm_rank
from tests.engines.harness.drafts import DraftTests


class TestDrafts(DraftTests):
    engine, rank = "vllm", vllm_rank
    with_draft = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
    stock, kernel = "vllm serve '{}' --tensor-parallel-size 2", "--moe-backend"
    draft_class = "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP"
