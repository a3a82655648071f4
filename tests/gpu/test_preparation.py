"""The trtllm layouts equal what FlashInfer's preparation gives on a GPU. Hopper will do."""

import pytest
import torch

import moeconv
from tests.producers import exported
from tests.upstream import read_layer

pytestmark = pytest.mark.gpu


def prepared(matrix, gated, is_scale, block_major):
    """One expert's `[up; gate]`, or a single projection, through FlashInfer's public functions."""
    import flashinfer
    from flashinfer.fused_moe import convert_to_block_layout, reorder_rows_for_gated_act_gemm

    if block_major:
        return convert_to_block_layout(flashinfer.shuffle_matrix_a(matrix, 64), 128)
    rows = reorder_rows_for_gated_act_gemm(matrix) if gated else matrix
    shuffle = flashinfer.shuffle_matrix_sf_a if is_scale else flashinfer.shuffle_matrix_a
    return shuffle(rows, 128)


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("gemma4-nvfp4", 4),
        ("nemotron_h-nvfp4", 2),
        ("gpt_oss-mxfp4", 2),
        ("qwen3_moe-mxfp8", 2),
        ("qwen3_moe-fp8", 4),
        ("qwen3_moe-fp8_block", 2),
    ],
)
def test_bytes(name, tp, tmp_path):
    export = exported(name)
    out = moeconv.shard(export.path, tmp_path / "out", tp=tp, backend="trtllm", verify=False).path
    whole, block_major = read_layer(export.path, export.prefix, export.format), "block" in name
    for rank in range(tp):
        stored = moeconv.load_rank(out, rank, "cuda")[export.prefix]
        layer = whole.share(rank, tp, 1, stored.spec.rank_intermediate, stored.spec.padded_hidden)
        halves = {"gemm1": [p for p in (layer.up, layer.gate) if p], "gemm2": [layer.down]}
        parts = {"codes": "weights"}
        if layer.up.scales is not None and not block_major:  # float scales are not rearranged
            parts["scales"] = "weights_scale"
        for gemm, projections in halves.items():
            for part, suffix in parts.items():
                joined = torch.cat([getattr(p, part) for p in projections], dim=1).cuda()
                options = (len(projections) == 2, part == "scales", block_major)
                theirs = torch.stack([prepared(matrix, *options) for matrix in joined])
                ours = stored.tensors[f"{gemm}_{suffix}"].view(torch.uint8)
                assert torch.equal(ours.flatten(), theirs.flatten()), (rank, gemm, part)
