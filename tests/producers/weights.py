"""The expert weights inside a transformers model: finding, drawing and replacing them."""

import torch

_TRANSPOSED = ("GptOssExperts", "Llama4TextExperts")  # hold [E, in, out]
_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def moe_blocks(model):
    return [module for module in model.modules() if "experts" in dict(module.named_children())]


def router(block):
    return block.router if hasattr(block, "router") else block.gate


def stored_matrices(experts, exported=()):
    """Writable `[..., out, in]` views, by name. `exported` has what follows `.experts.` on disk."""
    weights = {name: value for name, value in experts.named_parameters() if "bias" not in name}
    if isinstance(experts, torch.nn.ModuleList):  # transformers 4
        return {name.removesuffix(".weight"): value for name, value in weights.items()}
    if type(experts).__name__ in _TRANSPOSED:
        return {name: value.mT for name, value in weights.items()}
    if "gate_up_proj" in exported:  # Qwen3-VL keeps its stacks
        return weights
    if "gate_up_proj" in weights:
        weights["gate_proj"], weights["up_proj"] = weights.pop("gate_up_proj").chunk(2, dim=1)
    if "up_proj.weight" in exported:  # Step has a stack for each projection
        return weights
    mixtral_names = any(name.startswith("0.w1.") for name in exported)
    return {
        f"{index}.{_MIXTRAL[name] if mixtral_names else name}": matrix
        for name, stack in weights.items()
        for index, matrix in enumerate(stack)
    }


def draw(block):
    """Draw weights whose neighbouring scales all differ, so that a misplaced one shows."""
    for name, matrix in stored_matrices(block.experts).items():
        *stack, rows, columns = matrix.shape
        matrix.normal_(std=columns**-0.5)
        for height, width in ((rows, columns), (128, 128), (1, 16)):
            gains = _gains(*stack, -(-rows // height), -(-columns // width))
            gains = gains.repeat_interleave(height, -2)[..., :rows, :]
            matrix.mul_(gains.repeat_interleave(width, -1)[..., :columns])
        if name == "gate_up_proj" and hasattr(block.experts, "limit"):
            matrix.mul_(4)  # so that gpt-oss's clamp bites
        elif any(hasattr(block.experts, key) for key in ("limit", "swiglu_limit")):
            matrix.mul_(1 if "down" in name else 6)
    for name, tensor in block.experts.named_parameters():
        if name.endswith("bias"):
            tensor.normal_(std=0.5)
    for name, tensor in router(block).state_dict().items():
        if name.endswith("weight"):
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif name == "tid2eid":  # the experts of each token id
            tensor.copy_(
                torch.rand(len(tensor), router(block).num_experts).topk(tensor.shape[1])[1]
            )
        elif name.endswith("scale"):
            tensor.copy_(_gains(*tensor.shape))
        else:
            tensor.normal_(std=0.05)
    if hasattr(block, "e_score_correction_bias"):  # MiniMax's is outside its router
        block.e_score_correction_bias.normal_(std=0.05)


def _gains(*shape):
    return torch.empty(shape).uniform_(-0.75, 0.75).exp2()
