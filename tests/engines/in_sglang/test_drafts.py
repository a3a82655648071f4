from tests.engines.harness import sglang_rank
from tests.engines.harness.drafts import DraftTests


class TestDrafts(DraftTests):
    engine, rank = "sglang", sglang_rank
    with_draft = "--speculative-algorithm NEXTN"
    stock, kernel = "sglang serve --model-path '{}' --tp-size 2", "--moe-runner-backend"
    draft_class = "sglang.srt.models.deepseek_nextn:DeepseekV3ForCausalLMNextN"
