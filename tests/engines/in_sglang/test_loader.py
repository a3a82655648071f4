from tests.engines.harness import sglang_rank
from tests.engines.harness.either_engine import LoaderTests


class TestLoader(LoaderTests):
    engine, rank = "sglang", sglang_rank
    two_stages = "--pp-size 2"
    with_draft = "--speculative-algorithm NEXTN"
