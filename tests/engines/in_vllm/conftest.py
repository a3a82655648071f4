from tests.engines.harness import offline, vllm_rank

offline.stay_on_loopback()
vllm_rank.install()
