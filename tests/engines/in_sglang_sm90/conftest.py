from tests.engines.harness import device, offline, sglang_rank

device.card.major = 9  # SGLang looks at the GPU once, as it is imported
offline.stay_on_loopback()
sglang_rank.install()
