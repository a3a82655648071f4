from tests.engines.harness import offline, sglang_rank

offline.stay_on_loopback()
sglang_rank.install()
