"""compressed-tensors' formats, by llmcompressor."""

import datasets
import llmcompressor
import tokenizers
import torch
import transformers
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle import forward
from llmcompressor.modifiers.quantization import QuantizationModifier

from .models import VOCABULARY


def export(source, out, scheme, group_size=None):
    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights.group_size = group_size or group.weights.group_size
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    text = torch.randint(3, VOCABULARY, (4, 32)).tolist()
    # Required, although the text is already tokens.
    unused = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0}, unk_token="pad"))
    llmcompressor.oneshot(
        model=model,
        processor=transformers.PreTrainedTokenizerFast(tokenizer_object=unused, pad_token="pad"),
        recipe=QuantizationModifier(
            config_groups={"group_0": group}, ignore=["lm_head", r"re:.*\.gate$"]
        ),
        dataset=datasets.Dataset.from_list(
            [{"input_ids": line, "attention_mask": [1] * len(line)} for line in text]
        ),
        num_calibration_samples=len(text),
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(out, save_compressed=True)


def dequantize(parts, shape):
    # The library's one-call decompressor rounds to BF16; its two steps can be run in float32.
    if "weight_global_scale" not in parts:
        packed, scales = parts.get("weight_packed"), parts["weight_scale"].float()
        weights = preset_name_to_scheme("FP8_DYNAMIC" if packed is None else "W4A16", []).weights
        weights.group_size = weights.group_size and shape[1] // scales.shape[1]
        codes = parts["weight"] if packed is None else unpack_from_int32(packed, 4, shape)
        return forward.dequantize(codes, scales, args=weights, dtype=torch.float32)
    return forward.dequantize(
        unpack_fp4_from_uint8(parts["weight_packed"], *shape, dtype=torch.float32),
        parts["weight_scale"].float(),
        global_scale=parts["weight_global_scale"],
        args=preset_name_to_scheme("NVFP4", ["Linear"]).weights,
        dtype=torch.float32,
    )
