"""`check` knows SGLang's names, and SGLang is right with what `pad` writes."""

import argparse
import importlib.metadata

from sglang.srt.server_args import ServerArgs

from moeconv.engines.sglang.facts import SGLANG
from tests.engines.harness import padding, sglang_rank


def test_it_takes_the_names_that_moeconv_says_it_does():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    for flag in SGLANG.flags.names:
        taken = SGLANG.flags.taken(flag, importlib.metadata.version("sglang"))
        assert set(taken) == set(parser._option_string_actions[f"--{flag}"].choices)


def test_filled_input_scales_give_the_calibrated_answers(model, tmp_path):
    padding.check_filled_input_scales(sglang_rank, "sglang serve --model-path", model, tmp_path)


def test_a_shared_expert_is_padded_to_whole_blocks(tmp_path):
    serve = "sglang serve --model-path {} --tp-size 4"
    padding.check_padded_shared_expert(sglang_rank, serve, tmp_path)
