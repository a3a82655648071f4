"""Published block-FP8 models at their real widths, attention included, with random weights.

python -m tests.server.whole_models NAME FOLDER LAYERS
"""

import json
import sys
from dataclasses import dataclass, replace
from multiprocessing import Pool
from pathlib import Path

from numpy.random import default_rng
from tokenizers import Tokenizer, models

from moeconv.testing.synthetic import Synthetic


@dataclass(frozen=True)
class Qwen3(Synthetic):
    format: str = "fp8_block"
    experts: int = 128
    heads: int = 32
    kv_heads: int = 4
    vocabulary: int = 16384

    def _config(self):
        config = super()._config()
        routers = [f"{self.block.format(layer)}.gate" for layer in range(self.layers)]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", *routers],
        }
        return config | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "torch_dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "tie_word_embeddings": False,
            "max_position_embeddings": 40960,
            "rope_theta": 1e6,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": 128,
            "hidden_act": "silu",
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
        }

    def _tensors(self, layer):
        yield from super()._tensors(layer)
        at, table = f"model.layers.{layer}", (self.vocabulary, self.hidden)
        norms = {"input_layernorm": self.hidden, "post_attention_layernorm": self.hidden}
        for name, size in (norms | self._norms()).items():
            yield f"{at}.{name}.weight", "BF16", (size,), 1.0
        for name, shape in self._linears().items():
            for suffix, *rest in self._matrix(*shape, gain=0.5):
                yield f"{at}.{name}.{suffix}", *rest
        if layer == 0:
            yield "model.embed_tokens.weight", "BF16", table, 1.0
        if layer == self.layers - 1:
            yield "model.norm.weight", "BF16", (self.hidden,), 1.0
            yield "lm_head.weight", "BF16", table, 2 * self.hidden**-0.5

    def _norms(self):
        return {"self_attn.q_norm": 128, "self_attn.k_norm": 128}

    def _linears(self):
        return {
            "self_attn.q_proj": (128 * self.heads, self.hidden),
            "self_attn.k_proj": (128 * self.kv_heads, self.hidden),
            "self_attn.v_proj": (128 * self.kv_heads, self.hidden),
            "self_attn.o_proj": (self.hidden, 128 * self.heads),
        }


@dataclass(frozen=True)
class DeepSeekV3(Qwen3):
    """Without its dense layers."""

    model_type: str = "deepseek_v3"

    def _config(self):
        config = super()._config()
        del config["head_dim"]
        config["n_routed_experts"] = config.pop("num_experts")
        return config | {
            "architectures": ["DeepseekV3ForCausalLM"],
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 0,
            "moe_layer_freq": 1,
            "num_nextn_predict_layers": 0,
            "n_shared_experts": 1,
            "n_group": 8,
            "topk_group": 4,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "routed_scaling_factor": 2.5,
        }

    def _tensors(self, layer):
        yield from super()._tensors(layer)
        bias = f"{self.block.format(layer)}.gate.e_score_correction_bias"
        yield bias, "F32", (self.experts,), 1e-3

    def _norms(self):
        return {"self_attn.q_a_layernorm": 1536, "self_attn.kv_a_layernorm": 512}

    def _linears(self):
        return {
            "self_attn.q_a_proj": (1536, self.hidden),
            "self_attn.q_b_proj": ((128 + 64) * self.heads, 1536),
            "self_attn.kv_a_proj_with_mqa": (512 + 64, self.hidden),
            "self_attn.kv_b_proj": ((128 + 128) * self.heads, 512),
            "self_attn.o_proj": (self.hidden, 128 * self.heads),
            "mlp.shared_experts.gate_proj": (self.intermediate, self.hidden),
            "mlp.shared_experts.up_proj": (self.intermediate, self.hidden),
            "mlp.shared_experts.down_proj": (self.hidden, self.intermediate),
        }


_DEEPSEEK_RANK = DeepSeekV3(experts=256, hidden=7168, intermediate=256, heads=16, kv_heads=16)
# "2of8" has the widths that two ranks of TP 8 hold together, and "ep8" those of one under EP 8.
MODELS = {
    "qwen3_30b": Qwen3(hidden=2048, intermediate=768, vocabulary=151936),
    "qwen3_235b_2of8": Qwen3(hidden=4096, intermediate=384, heads=16, kv_heads=2),
    "deepseek_v3_1of8": _DEEPSEEK_RANK,
    "deepseek_v3_ep8": replace(_DEEPSEEK_RANK, experts=32, intermediate=2048),
    "glm5_1of8": replace(_DEEPSEEK_RANK, hidden=6144),  # with DeepSeek's attention
}


def write_tokenizer(folder, size):
    words = {f"w{n}": n for n in range(size)}
    Tokenizer(models.WordLevel(words, unk_token="w2")).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _write(name, folder, layers):
    model = replace(MODELS[name], layers=layers)
    model.write(folder, sparse=True)
    order = sorted(range(layers), key=lambda n: n not in (0, layers - 1))  # the longest first
    with Pool() as pool:
        pool.starmap(model.write_layer, [(folder, n, default_rng(n)) for n in order], chunksize=1)
    write_tokenizer(folder, model.vocabulary)


if __name__ == "__main__":
    _write(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
