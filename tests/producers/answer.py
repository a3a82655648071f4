"""What a transformers MoE block's own router and experts give, in float32."""

import torch

from .weights import router

TOKENS = 16


def answer(block, hidden):
    tokens, logits, ids, weights = _tokens_for_every_expert(block, hidden)
    if hasattr(block, "fc1_latent_proj"):  # the experts, unlike the router, are narrower
        tokens = block.fc1_latent_proj(tokens).bfloat16().float()
    return {
        "hidden_states": tokens,
        "router_logits": logits.float(),
        "topk_ids": ids.int(),
        "topk_weights": weights.float(),
        "output": _routed_output(block, tokens, ids, weights),
    }


def _tokens_for_every_expert(block, hidden):
    for _ in range(2000):
        tokens = torch.randn(TOKENS, hidden).bfloat16().float()  # kernels take BF16
        logits, ids, weights = _route(block, tokens)
        if len(ids.unique()) == logits.shape[1]:
            return tokens, logits, ids, weights
    raise RuntimeError(f"{TOKENS} tokens do not reach every expert: use fewer experts")


def _route(block, tokens):
    gate = router(block)
    if isinstance(block.experts, torch.nn.ModuleList):
        # transformers 4 does not expose its choice. `output` is still the block's own.
        logits = gate(tokens)
        best, ids = logits.topk(block.top_k)
        return logits, ids, best.softmax(-1)
    if type(gate).__name__ == "Llama4Router":  # scores are zero but for the chosen
        scores, logits = gate(tokens)
        weights, ids = scores.topk(gate.top_k)
        return logits, ids, weights
    if type(gate).__name__ == "Gemma4TextRouter":  # does not return its logits
        seen = []
        with gate.proj.register_forward_hook(lambda _, inputs, output: seen.append(output)):
            _, weights, ids = gate(tokens)
        return seen[0], ids, weights
    if hasattr(gate, "tid2eid"):  # token n has id n
        logits, weights, ids = gate(tokens, torch.arange(TOKENS))
    elif hasattr(block, "e_score_correction_bias"):
        logits, weights, ids = gate(tokens, block.e_score_correction_bias)
    else:
        logits, weights, ids = gate(tokens)
    if type(block).__name__.startswith(("MiniMaxM3", "Step3")):  # the block scales the output
        weights = weights * block.routed_scaling_factor
    return logits, ids, weights


def _routed_output(block, tokens, ids, weights):
    if isinstance(block.experts, torch.nn.ModuleList):
        return block(tokens[None])[0][0]
    if type(block).__name__ == "Llama4TextMoe":  # the block, not the experts, applies the weights
        with block.shared_expert.register_forward_hook(lambda _, inputs, output: output * 0):
            return block(tokens)[0]
    return block.experts(tokens, ids, weights)
