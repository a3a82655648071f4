"""What can be fuzzed: each target's seeds, its judge, and the modules whose coverage guides it."""

import json
from collections.abc import Callable
from typing import NamedTuple

import moeconv
from moeconv.checkpoint.files.index import INDEX
from moeconv.shards.changes import LossyStep
from moeconv.shards.records import PAD_RECORD, lossy_record
from moeconv.testing.synthetic import Synthetic
from scripts.fuzzing import records
from scripts.fuzzing.mutation import mutate_json, mutate_words
from tests.checkpoint import judges


class Target(NamedTuple):
    seeds: Callable  # given a folder, which it may fill
    judge: Callable  # given that folder and an input
    modules: tuple[str, ...]  # how their names start, after "moeconv."
    mutate: Callable = mutate_json


def header_seeds(folder):
    tensors = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
        "b.é": {"dtype": "F4", "shape": [2, 3], "data_offsets": [4, 7]},
        "c": {"dtype": "BF16", "shape": [0, 5], "data_offsets": [7, 7]},
    }
    texts = [json.dumps(dict(list(tensors.items())[:n])).encode() for n in range(5)]
    return texts + [judges.framed(text + b"  ") for text in texts]


def check_header(folder, data):
    """Mutations seldom keep a length prefix right, so each input is also tried as bare JSON."""
    return judges.judge_header(folder, data) | judges.judge_header(folder, judges.framed(data))


def index_seeds(folder):
    Synthetic("mxfp4", 1, 32, 32, 2, "nemotron_h").write(folder)
    text = json.dumps(json.loads((folder / INDEX).read_bytes()))
    return [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]


def manifest_seeds(folder):
    conversions = [
        (Synthetic("nvfp4", 2, 64, 64, 1), {"tp": 2}),
        (Synthetic("mxfp4", 3, 64, 64, 1, "gpt_oss"), {"ep": 2, "backend": "cutlass"}),
        (Synthetic("fp8_block", 2, 128, 128, 1, "deepseek_v3"), {"backend": "deepgemm"}),
    ]
    for number, (model, options) in enumerate(conversions):
        source, out = model.write(folder / f"source-{number}"), folder / f"out-{number}"
        done = moeconv.shard(source, out, verify=False, allow_lossy=True, **options)
        yield json.dumps(done.manifest.to_json()).encode()


COMMANDS = (
    "HF_TOKEN=x vllm serve m -tp 2 --revision v1 --tokenizer a/b \\\n --api-key 'k' > log # why",
    "vllm serve m -dp 2 -ep --enable-eplb --eplb-config.num_redundant_experts 2 --no-enable-lora",
    """vllm serve m --hf-overrides '{"text_config": {"a": 1}}' -sc '{"model": "m"}'""",
    """vllm serve m --load-format runai_streamer --model-loader-extra-config '{"key": "k"}'""",
    "docker run -e A=b vllm/vllm-openai --model=m --kernel-config.moe_backend triton",
    "cd /srv && python -m vllm.entrypoints.openai.api_server --model m --hf-config-path m",
    "sglang serve m --tp 4 --dp 2 --enable-dp-attention --moe-a2a-backend deepep --moe-dp-size 1",
    "sglang serve --model-path m --tp 2 --dwdp-size 2 --speculative-draft-model-path m/draft",
    "python -m sglang.launch_server --model m --enable-prefill-cp --cp-strategy zigzag --ep 1",
)
CONFIG_FILES = (
    "model: m\nrevision: 2025-06-30\nserved-model-name: [a, b]\nenable-lora: false\n",
    "tensor-parallel-size: &n 2\ndata-parallel-size: *n\nenable-expert-parallel: true\n",
    "kernel-config:\n  moe_backend: triton\nhf-overrides: {a: 1}\nspeculative-config.model: m\n",
    "tp-size: 2\nmoe-runner-backend: triton\njson-model-override-args: '{}'\ntokenizer-path: m\n",
)


def with_a_model(texts):
    def seeds(folder):
        Synthetic("fp8_block", 4, 128, 256, 1, "deepseek_v3").write(folder / "model")
        return [text.encode() for text in texts]

    return seeds


def config_seeds(folder):
    """Each input names a model, and holds its configs."""
    models = [
        Synthetic("nvfp4", 4, 256, 64, 1),
        Synthetic("mxfp4", 4, 64, 64, 1, "gpt_oss"),
        Synthetic("fp8_block", 4, 128, 128, 1, "deepseek_v3"),
        Synthetic("fp8_tensor", 4, 128, 128, 1, "nemotron_h"),
        Synthetic("int4", 4, 256, 256, 1),
    ]
    for number, model in enumerate(models):
        source = model.write(folder / f"model-{number}")
        paths = [source / name for name in judges.CONFIGS if (source / name).exists()]
        files = {path.name: json.loads(path.read_bytes()) for path in paths}
        yield json.dumps({"model": number, **files}).encode()


def pad_record_seeds(folder):
    source = Synthetic("nvfp4", 4, 256, 64, 1).write(folder / "model")
    return [(moeconv.pad(source, folder / "padded", tp=2).path / PAD_RECORD).read_bytes()]


def lossy_record_seeds(folder):
    return [lossy_record([LossyStep(f"layers.{n}.mlp.experts", "a", 0.01) for n in range(2)])]


def front_matter_seeds(folder):
    source = Synthetic("nvfp4", 4, 256, 64, 1).write(folder / "model")
    (source / "README.md").write_text("A model")
    moeconv.shard(source, folder / "shards", verify=False)
    fronts = (
        "license: apache-2.0\ntags: &a [b, c]\nother: *a",
        "license: other\nlicense_name: A 1.0\nlicense_link: https://a/b\nextra_gated_prompt: |\n a",
    )
    return [f"---\n{front}\n---\n# A model".encode() for front in fronts]


_FILES = ("io.header", "io.jsonfile", "stores.store", "checkpoint.files.")
_LAUNCH = ("engines.", "launch.")
_CONFIGS = ("checkpoint.", "engines.configs.", "engines.servability", "convert.served")
_RECORDS = ("io.jsonfile", "shards.")
TARGETS = {
    "header": Target(header_seeds, check_header, _FILES),
    "index": Target(index_seeds, judges.judge_index, _FILES),
    "manifest": Target(
        manifest_seeds, judges.judge_manifest, (*_FILES, "shards.manifest", "runtime.spans")
    ),
    "launch": Target(with_a_model(COMMANDS), judges.judge_launch, _LAUNCH, mutate_words),
    "launch-yaml": Target(
        with_a_model(CONFIG_FILES), judges.judge_launch_file, _LAUNCH, mutate_words
    ),
    "configs": Target(config_seeds, judges.judge_configs, _CONFIGS),
    "pad-record": Target(pad_record_seeds, judges.judge_pad_record, (*_FILES, "shards.records")),
    "lossy-record": Target(
        lossy_record_seeds, judges.judge_lossy_record, (*_FILES, "shards.records")
    ),
    "rank-record": Target(records.rank_seeds, records.judge_rank, _RECORDS),
    "run-record": Target(
        records.work_seeds("run.json"), records.judge_resume("run.json"), _RECORDS
    ),
    "receipt": Target(records.work_seeds("*.receipt"), records.judge_resume("*.receipt"), _RECORDS),
    "upload-record": Target(
        records.upload_seeds, records.judge_upload, (*_FILES, "transfer.hub.branch")
    ),
    "front-matter": Target(
        front_matter_seeds, judges.judge_front_matter, ("transfer.hub.card",), mutate_words
    ),
}
