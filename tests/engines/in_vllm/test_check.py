"""`check` says of a command what vLLM does with it, and vLLM is right with what `pad` writes."""

import importlib.metadata
import json
from typing import get_args

import pytest
from vllm.config import kernel, parallel

import moeconv
from moeconv.engines.vllm.facts import VLLM
from tests.engines.harness import padding, repairs, vllm_rank
from tests.engines.harness.models import reconfigured
from tests.engines.harness.repairs import small


def test_it_takes_the_names_that_moeconv_says_it_does():
    release = importlib.metadata.version("vllm")
    names = {
        "moe-backend": getattr(kernel, "InTreeMoEBackend", kernel.MoEBackend),
        "all2all-backend": parallel.All2AllBackend,
    }
    for flag, literal in names.items():
        assert set(VLLM.flags.taken(flag, release)) == set(get_args(literal))


def test_filled_input_scales_give_the_calibrated_answers(model, tmp_path):
    padding.check_filled_input_scales(vllm_rank, "vllm serve", model, tmp_path)


def test_a_shared_expert_is_padded_to_whole_blocks(tmp_path):
    padding.check_padded_shared_expert(vllm_rank, "vllm serve {} -tp 4", tmp_path)


def test_a_file_with_no_producer_is_a_problem(model, tmp_path):
    sound = model(small("nvfp4"))
    source = repairs.spoilt(sound.folder, tmp_path / "source", repairs.separate())
    launch, file = f"vllm serve {source}", source / "hf_quant_config.json"
    assert repairs.built(vllm_rank, launch) and moeconv.check(launch=launch, gpu="B200").ok
    file.write_text(json.dumps({"quantization": json.loads(file.read_text())["quantization"]}))
    assert repairs.built(vllm_rank, launch) is None
    assert padding.remedy_of("pad", launch)


@pytest.mark.parametrize(("heads", "shared", "tp"), [(8, 8, 16), (12, 6, 4), (12, 3, 2)])
def test_heads_that_tp_cannot_split_stop_it(model, tmp_path, heads, shared, tp):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": shared}
    source = reconfigured(model(small("nvfp4")), tmp_path / "source", **sizes)
    launch = f"vllm serve {source} -tp {tp}"
    unread = " --load-format dummy"  # the tensors are for other heads, and would stop it at any TP
    assert repairs.built(vllm_rank, launch + unread) is None
    with pytest.raises(moeconv.CheckFailed, match="heads") as failed:
        moeconv.check(launch=launch, gpu="B200", allow=["module_mismatch"])
    assert repairs.built(vllm_rank, failed.value.problems[0].remedies[0].serve_command + unread)
