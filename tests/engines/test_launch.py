"""`--launch`, with no engine. The folders beside this one hold it to the engines' own code."""

import json
import re
import shlex
import subprocess

import pytest

import moeconv
from moeconv import Refusal
from moeconv.launch.reading import read_workers
from moeconv.launch.shell import LONGEST
from moeconv.parallel import ParallelConfig
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.pasted import for_output, parse_launch

NVFP4 = Recipe("nvfp4", intermediate=192, quantized=())
FP8_BLOCK = Recipe("fp8_block", intermediate=256, quantized=())
SHARDS = {"load-format": "moeconv"}
NAMED = "--served-model-name m --load-format moeconv"


@pytest.mark.parametrize(
    ("pasted", "printed"),
    [
        ("vllm serve m -tp 4", f"vllm serve OUT -tp 4 {NAMED}"),
        ("$ vllm serve m -tp=4\r\n", f"vllm serve OUT -tp=4 {NAMED}"),
        (
            "A=1 B='x y' /opt/bin/vllm serve 'm' \\ \r\n  --tensor_parallel_size 4  # why",
            f"A=1 B='x y' /opt/bin/vllm serve OUT \\\n  --tensor_parallel_size 4 {NAMED}  # why",
        ),
        (
            "export A=1\nvllm serve --model=m -tp 4 --port $PORT > log 2>&1 &",
            f"export A=1\nvllm serve --model=OUT -tp 4 --port $PORT {NAMED} > log 2>&1 &",
        ),
        (
            "vllm serve m -tp 4 2>&1 | tee -a log\ncurl -s url",
            f"vllm serve OUT -tp 4 {NAMED} 2>&1 | tee -a log\ncurl -s url",
        ),
        (
            "vllm serve m \\\n  --revision v2 \\\n  -tp 4 --served-model-name a --load_format auto",
            "vllm serve OUT \\\n  -tp 4 --served-model-name a --load_format moeconv",
        ),
        ("vllm serve -tp 4 m", f"vllm serve OUT -tp 4 {NAMED}"),
        ("vllm serve --port=1 m -tp 4", f"vllm serve OUT --port=1 -tp 4 {NAMED}"),
        (
            "vllm serve \\\n  --enforce-eager \\\n  m \\\n  -tp 4",
            f"vllm serve OUT \\\n  --enforce-eager \\\n  -tp 4 {NAMED}",
        ),
        (
            "vllm serve m -tp 4 --disable-access-log-for-endpoints /health --chat-template a\\ b",
            "vllm serve OUT -tp 4 --disable-access-log-for-endpoints /health --chat-template a\\ b "
            + NAMED,
        ),
        (
            "docker run --gpus all -p 80:80 image vllm\N{NO-BREAK SPACE}serve m -tp 4",
            f"docker run --gpus all -p 80:80 image vllm serve OUT -tp 4 {NAMED}",
        ),
        (
            "docker run --ipc=host host:5000/vllm/vllm-openai:v1 --model m -tp 4",
            f"docker run --ipc=host host:5000/vllm/vllm-openai:v1 --model OUT -tp 4 {NAMED}",
        ),
        (
            "docker run --entrypoint vllm vllm/vllm-openai serve m -tp 4",
            f"docker run --entrypoint vllm vllm/vllm-openai serve OUT -tp 4 {NAMED}",
        ),
    ],
)
def test_a_command_keeps_its_spelling(pasted, printed):
    launch = parse_launch(pasted)
    assert launch.engine_args.parallel == ParallelConfig(4, 1, 1)
    assert for_output(launch, "OUT", SHARDS) == printed


@pytest.mark.parametrize(
    ("flags", "ep"),
    [
        ("--no-enable-expert-parallel", 1),
        ("-ep --no_enable_expert_parallel", 1),
        ("-ep --disable-expert-parallel", 1),
        ("--no-enable-expert-parallel -ep", 2),
    ],
)
def test_a_negated_switch_is_off(flags, ep):
    engine_args = parse_launch(
        f"vllm serve m -tp 2 --no-enable-lora --no-enable-eplb {flags}"
    ).engine_args
    assert (engine_args.parallel.ep, engine_args.lora, engine_args.balanced) == (ep, False, False)


@pytest.mark.parametrize(
    "flag",
    [
        """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""",
        """--compilation-config='{"mode":3}'""",
        """--allowed-origins '["*"]'""",
        """-cc.custom_ops '["all"]'""",
    ],
)
def test_json_whose_quotes_a_shell_ate_is_refused_and_the_advice_works(tmp_path, flag):
    def through_a_shell(word):
        return subprocess.check_output(["bash", "-c", f"printf %s {word}"], cwd=tmp_path, text=True)

    with pytest.raises(Refusal, match="not valid JSON") as refused:
        parse_launch(through_a_shell(f'"vllm serve m {flag}"'))
    (tmp_path / "FILE").write_text(f"vllm serve m {flag}\n")
    advised = re.search(r"give --launch (\S+)\.", refused.value.remedy)[1]
    (launch,) = read_workers(advised.replace("FILE", str(tmp_path / "FILE")))
    assert flag in for_output(launch, "OUT", {})


def test_brackets_that_are_no_json_are_left_alone():
    flags = "--chat-template '{{ a[1:] }}' --host [::] --speculative-config.model [ngram]"
    flags += """ --kv-transfer-config "{\\"kv_port\\": $PORT}" --speculative-config "$DRAFT\""""
    assert flags in for_output(parse_launch(f"vllm serve m {flags}"), "OUT", {})


@pytest.mark.parametrize(
    ("family", "flags", "ep"),
    [
        ("qwen3_moe", "--dwdp-size 2", 2),
        ("deepseek_v3", "--enable-waterfill", 2),
        ("qwen3_moe", "--moe-runner-backend megamoe", 2),
        ("qwen3_moe", "--enable-prefill-cp --cp-strategy zigzag", 1),
        ("deepseek_v3", "--enable-prefill-cp --cp-strategy interleave", 2),
        ("glm_moe_dsa", "--enable-prefill-cp --cp-strategy zigzag", 2),
        ("glm_moe_dsa", "--enable-prefill-cp --cp-strategy interleave", 1),
    ],
)
def test_a_flag_that_forces_ep_is_followed(model, family, flags, ep):
    source = model(Recipe("fp8_block", family, intermediate=256, quantized=())).folder
    planned = moeconv.plan(source, launch=f"sglang serve m --tp 2 {flags}", gpu="H200")
    assert (planned.manifest.moe_ep, planned.manifest.moe_tp) == (ep, 2 // ep)


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m -dp 2 -ep --enable-fault-tolerance",
        "sglang serve m --weight-cache-mode daemon",
        "sglang serve m --startup-weight-load-mode overlap",
    ],
)
def test_what_shards_cannot_serve_is_left_to_pad(model, out, command):
    source, options = model(FP8_BLOCK).folder, {"launch": command, "gpu": "H200"}
    with pytest.raises(Refusal, match="or use `moeconv pad`"):
        moeconv.shard(source, out, **options)
    assert command.split()[-1] in moeconv.pad(source, out, **options).serve_command


def test_sleep_mode_is_taken(model):
    command = "vllm serve m --enable-sleep-mode --no-enable-fault-tolerance"
    planned = moeconv.plan(model(FP8_BLOCK).folder, "OUT", launch=command, gpu="H200")
    assert planned.standalone_command.startswith(command.replace(" m ", " OUT "))


def test_nothing_is_run_and_a_folder_stays_one_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch = parse_launch('touch a; vllm serve m --api-key "$(touch b)" --host `touch c`')
    for_output(launch, "x", SHARDS)
    assert list(tmp_path.iterdir()) == []
    folder = "it's $(here); too"
    command = for_output(parse_launch("vllm serve m"), folder, SHARDS)
    script = f'vllm() {{ printf %s "$2"; }}; {command}'
    assert subprocess.check_output(["bash", "-c", script], text=True) == folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_flags_override_a_config_file(tmp_path, encoding):
    file = tmp_path / "a config.yaml"
    text = "model: m\r\ntensor_parallel_size: 8\r\ndata-parallel-size: 2\r\n"
    file.write_bytes(f"{text}enable-expert-parallel: true\r\n".encode(encoding))
    launch = parse_launch(f"vllm serve --config {shlex.quote(str(file))} -tp 2")
    assert (launch.settings.get("model"), launch.engine_args.parallel) == (
        "m",
        ParallelConfig(2, 2, 4),
    )


@pytest.mark.parametrize(
    ("pasted", "message"),
    [
        ("trtllm-serve m", "no command that moeconv knows"),
        ("vllm serve a; vllm serve b", "1 and 2 serve different models"),
        ("vllm serve m -tp $TP", r"--tensor-parallel-size as \$TP, which moeconv does not expand"),
        ("vllm serve m -tp 2 $MORE", "may hold flags"),
        ("vllm serve m -tp four", "must be a whole number"),
        ("vllm serve m -tp", "gives -tp no value"),
        ("vllm serve 'm", "not closed"),
        ("vllm serve m\x1b[2J", "control character"),
        ("vllm serve m --kernel-config {", "not a JSON object"),
        ("vllm serve m --config a.yaml --config b.yaml", "more than one --config"),
        ("vllm serve --model a --model b", "more than one --model"),
        ("python -m vllm.entrypoints.openai.api_server m", "Put --model before it"),
        ("python -m sglang.launch_server m", "Put --model before it"),
        ('vllm serve m --kernel-config "$KERNEL"', "does not expand"),
        ("sglang serve m --tp 4 --dwdp-size 2", "no other --dwdp-size"),
        ("sglang serve m --kt-weight-path w", "experts from other files"),
        ("sglang serve m --model-checksum", "the source's checksums"),
        ("vllm serve m --config nowhere.yaml", "no file here"),
        ("vllm serve m -ep --enable-elastic-ep", "Leave out --enable-elastic-ep"),
        ("vllm serve m \\\n  # --enforce-eager \\\n  -tp 2", "-tp after the end"),
        ("vllm serve m --port 1\n  -tp 2", "-tp after the end"),
        ("vllm serve m > log 2>&1 -tp 2", "-tp after the end"),
        ("vllm serve m --api-key <key> -tp 2", "-tp after the end"),
        ('docker run --entrypoint sh vllm/vllm-openai -c "vllm serve $M"', "inside quotes"),
        ("docker run --entrypoint=/run.sh vllm/vllm-openai m", "no command that moeconv knows"),
        ("vllm serve m --tp 2", "Write --tensor-parallel-size"),
        ("sglang serve --model m --enable-ep-moe", "Write --ep-size N"),
        ("vllm serve m \\ -tp 2", "backslash that ends no line"),
        ("vllm serve m \\   -tp 2", "backslash that ends no line"),
        ("vllm serve 'm'\\ -tp 2", "backslash that ends no line"),
        ("vllm serve m \N{EM DASH}tensor-parallel-size 2", "typeset dash"),
        ("vllm serve m --tensor\N{NON-BREAKING HYPHEN}parallel-size 2", "typeset dash"),
        ("vllm serve m -tp2", "Write --tensor-parallel-size 2"),
        ("sglang serve m --tp2", "Write --tp-size 2"),
        ("vllm serve m --tensor-paralell-size 2", "Write --tensor-parallel-size"),
        ("sglang serve m --mem_fraction_static 0.8", "Write --mem-fraction-static"),
        ("vllm serve m --config=a.yaml", "does not read the file"),
        ("vllm serve m --enable-lora=false", "Give it alone"),
        ("vllm serve m -ep false", "false, which is neither the model nor"),
        ("sglang serve --model m --enable-eplb true", "true, which is neither the model nor"),
        ("vllm serve --port 1 m", "whether m in --launch is the model"),
        ("cd /srv && vllm serve ./m", "another folder.*as SRC"),
        ("vllm serve --max-model-len 8", "names no model"),
        pytest.param("vllm serve " + "m" * LONGEST, "the limit is", id="long"),
    ],
)
def test_what_cannot_be_read_is_refused(pasted, message):
    with pytest.raises(Refusal, match=message):
        moeconv.plan(launch=pasted, gpu="B200")


@pytest.mark.parametrize(
    ("recipe", "gpu", "command", "backend", "kernel"),
    [
        (NVFP4, "B200", "vllm serve M -tp 1", "trtllm", "flashinfer_trtllm"),
        (NVFP4, "B200", "vllm serve M -tp 2", "portable", "flashinfer_trtllm"),  # it pads each rank
        (NVFP4, "B200", "vllm serve M -tp 2 --enable-lora", "portable", "triton or marlin"),
        (NVFP4, "RTX PRO 6000", "vllm serve M", "cutlass", "flashinfer_cutlass"),
        (NVFP4, "A100", "vllm serve M --moe-backend marlin", "portable", "marlin"),
        (
            *(Recipe("mxfp8", intermediate=256, quantized=()), "RTX PRO 6000", "vllm serve M"),
            *("portable", "marlin or humming"),
        ),
        (FP8_BLOCK, "H200", "vllm serve M -tp 2", "portable", "triton"),
        (FP8_BLOCK, "H200", "vllm serve M -tp 2 -ep", "cutlass", "flashinfer_cutlass"),
        (FP8_BLOCK, "H200", "VLLM_USE_DEEP_GEMM=1 vllm serve M", "portable", "deep_gemm"),
        (
            *(FP8_BLOCK, "H200"),
            "VLLM_USE_DEEP_GEMM_E8M0=0 vllm serve M --moe-backend deep_gemm",
            *("deepgemm", "deep_gemm"),
        ),
        (FP8_BLOCK, "B200", "sglang serve --model M --tp 2", "trtllm", "flashinfer_trtllm"),
    ],
    ids=name,
)
def test_the_target_follows_the_kernel(model, recipe, gpu, command, backend, kernel):
    source = model(recipe).folder
    planned = moeconv.plan(source, "OUT", launch=command, gpu=gpu)
    assert (planned.manifest.backend, planned.launch.kernel) == (backend, kernel)
    assert planned.standalone_command.startswith(command.replace(" M", " OUT"))
    assert ("moe-backend" in planned.serve_command) == ("moe-backend" in command)


def test_a_change_of_values_is_said_beforehand(model):
    command = "vllm serve M --moe-backend deep_gemm"
    (note,) = moeconv.plan(model(FP8_BLOCK).folder, launch=command, gpu="H200").launch.notes
    assert "will requantize" in note


@pytest.mark.parametrize(
    ("recipe", "command", "options", "advice", "followed"),
    [
        (
            *(NVFP4, "vllm serve M --moe-backend flashinfer_trtllm", {"gpu": "H200"}),
            *("Leave out --moe-backend", ("vllm serve M", {"gpu": "H200"})),
        ),
        (
            *(NVFP4, "vllm serve M", {"gpu": "B200", "backend": "cutlass"}),
            *("Leave out --backend", ("vllm serve M", {"gpu": "B200"})),
        ),
        (NVFP4, "vllm serve M", {}, "give --gpu too", ("vllm serve M", {"gpu": "B200"})),
        (
            *(Recipe("nvfp4_w4a16", quantized=()), "sglang serve --model M", {"gpu": "B200"}),
            "Launch it with --moe-runner-backend marlin",
            ("sglang serve --model M --moe-runner-backend marlin", {"gpu": "B200"}),
        ),
        (
            *(NVFP4, "vllm serve M --load-format tensorizer", {"gpu": "B200"}),
            *("Leave it out", ("vllm serve M", {"gpu": "B200"})),
        ),
    ],
    ids=name,
)
def test_a_refusal_comes_before_any_work_and_its_advice_works(
    model, tmp_path, recipe, command, options, advice, followed
):
    source, out = model(recipe).folder, tmp_path / "out"
    with pytest.raises(Refusal, match=re.escape(advice)):
        moeconv.shard(source, out, launch=command, **options)
    assert not out.exists()
    assert moeconv.shard(source, out, launch=followed[0], **followed[1], verify=False).serve_command


def test_the_command_is_not_stored(model, tmp_path):
    command = f"HF_TOKEN=a-secret vllm serve '{model(NVFP4).folder}' -tp 2"
    made = moeconv.shard(out=tmp_path / "out", launch=command, gpu="B200")
    assert "a-secret" not in json.dumps(made.to_json())
    assert not any(b"a-secret" in f.read_bytes() for f in made.path.rglob("*") if f.is_file())
    assert json.dumps(made.to_json()["launch"]["stock"]) == '"right"'


def test_a_padded_checkpoint_needs_no_load_format(model, tmp_path):
    command = "vllm serve M -tp 8 --served-model-name a"
    padded = moeconv.pad(model(NVFP4).folder, tmp_path / "out", launch=command, gpu="B200")
    assert padded.serve_command == command.replace("M", str(padded.path))
    assert (padded.padded_intermediate, padded.launch.stock) == (512, "wrong")


@pytest.mark.parametrize(
    ("asked", "backend"), [("flashinfer_cutlass", "cutlass"), ("marlin", "portable")]
)
def test_an_engines_name_for_a_kernel(model, asked, backend):
    planned = moeconv.plan(model(NVFP4).folder, tp=2, backend=asked)
    assert planned.manifest.backend == backend
    assert f"--moe-backend {asked}" in planned.serve_command


def test_a_container_is_given_a_whole_path_and_a_note(model):
    command = "docker run vllm/vllm-openai:latest m -tp 2"
    planned = moeconv.plan(model(FP8_BLOCK).folder, "shards", launch=command, gpu="H200")
    assert str(planned.path.absolute()) in shlex.split(planned.standalone_command)
    assert "Mount the output" in planned.launch.notes[0]


def test_paths_mean_what_they_meant_to_the_shell(model, monkeypatch):
    source = model(FP8_BLOCK).folder
    monkeypatch.setenv("HOME", str(source.parent))
    command = f"cd /srv && vllm serve ~/{shlex.quote(source.name)}"
    planned = moeconv.plan(out="shards", launch=command, gpu="H200")
    named = f"{planned.path.absolute()} --served-model-name {shlex.quote(str(source))}"
    assert named in planned.standalone_command


def test_a_variable_that_the_engine_has_dropped_is_named(model):
    command = "VLLM_FLASHINFER_MOE_BACKEND=throughput vllm serve m"
    (note,) = moeconv.plan(model(NVFP4).folder, launch=command, gpu="B200").launch.notes
    assert "no longer reads VLLM_FLASHINFER_MOE_BACKEND" in note


def test_a_kernel_that_moeconv_does_not_know_is_not_called_right(model):
    planned = moeconv.plan(model(NVFP4).folder, launch="vllm serve m --moe-backend new", gpu="B200")
    assert (planned.manifest.backend, planned.launch.stock) == ("portable", "unknown")


def test_plan_says_what_it_has_not_read(model):
    def reason(recipe):
        return moeconv.plan(
            model(recipe).folder, launch="vllm serve m", gpu="B200"
        ).launch.stock_reason

    assert ["global scales" in reason(recipe) for recipe in (NVFP4, FP8_BLOCK)] == [True, False]


def test_pad_refuses_what_padding_leaves_wrong(model, out):
    source = model(Recipe("nvfp4", intermediate=192, up_to_gate=1 / 1.5)).folder
    options = {"launch": "vllm serve m -tp 2", "gpu": "B200"}
    with pytest.raises(Refusal, match="different global scales.*moeconv shard"):
        moeconv.pad(source, out, **options)
    assert not out.exists()
    assert not moeconv.shard(source, out, **options, verify=False).manifest.lossy


def test_shards_that_are_there_are_kept_for_another_ep_size(model, out):
    def shard(flags, recipe=NVFP4, **options):
        source = model(recipe).folder
        return moeconv.shard(source, out, launch=f"vllm serve m {flags}", gpu="B200", **options)

    assert shard("-tp 2 -ep").bytes_written
    decode = shard("-dp 4 -ep")
    assert (decode.bytes_written, decode.manifest.moe_ep) == (0, 2)
    assert decode.standalone_command.endswith(f"-dp 4 -ep {NAMED}")
    with pytest.raises(Refusal, match="holds shards for --tp 2 --ep 2"):
        shard("-tp 4")
    with pytest.raises(Refusal, match="another source"):
        shard("-dp 4 -ep", Recipe("nvfp4", intermediate=256, quantized=()))
    assert shard("-dp 4 -ep", overwrite=True).manifest.moe_ep == 4


@pytest.mark.parametrize("ranks", [3, 12])
def test_advice_on_redundant_experts_can_be_followed(model, ranks):
    source, command = model(NVFP4).folder, f"vllm serve m -dp {ranks} -ep"
    with pytest.raises(Refusal, match="EPLB") as refused:
        moeconv.plan(source, launch=command, gpu="B200")
    count = re.search(r"(\d+) redundant experts", str(refused.value))[1]
    command += f" --enable-eplb --eplb-config.num_redundant_experts {count}"
    assert moeconv.plan(source, launch=command, gpu="B200").manifest.moe_ep == min(ranks, 8)


def test_a_flag_that_must_go_cannot_stay_in_a_config_file(model, tmp_path):
    (file := tmp_path / "a.yaml").write_text("tp-size: 2\ndp-size: 2\nenable-dp-attention: true")
    source, command = model(FP8_BLOCK).folder, f"sglang serve --model m --config {file}"
    with pytest.raises(Refusal, match="sets enable-dp-attention and dp-size.*to the command"):
        moeconv.plan(source, launch=command, gpu="H200")
    file.write_text("tp-size: 2")
    moved = moeconv.plan(source, launch=f"{command} --dp-size 2 --enable-dp-attention", gpu="H200")
    assert re.findall(r"\S*dp\S*(?: 2)?", moved.serve_command) == ["--attn-dp-size 2"]


@pytest.mark.parametrize("program", ["vllm serve m -tp 4", "sglang serve --model m --tp 4"])
def test_advice_on_padding_is_in_the_commands_own_words(model, program):
    source = model(FP8_BLOCK).folder
    (warning,) = moeconv.plan(source, launch=program, gpu="H200", align=128).warnings
    flags = re.search("With (.*) it would add 0%", warning)[1]
    assert moeconv.plan(source, launch=f"{program} {flags}", gpu="H200").warnings == []


def test_row_scales_are_no_block_to_split(model):
    options = moeconv.plan(model(Recipe("fp8_channel", intermediate=192)).folder).options
    assert not any(option.engine_cuts_block for option in options)


def test_an_engines_own_kernel_does_not_change_the_sizes(source):
    with pytest.raises(Refusal, match="no flags for --tp 4 --ep 2. Give --ep 4, or no --ep"):
        moeconv.plan(source, tp=4, ep=2, backend="marlin")
    assert moeconv.plan(source, tp=4, backend="marlin").serve_command


def test_a_misspelled_flag_for_ep_is_refused():
    with pytest.raises(Refusal, match="Write --enable-expert-parallel"):
        parse_launch("vllm serve m -tp 4 --enable-expert-paralel")
    assert (
        parse_launch("vllm serve m -tp 4 --no-enable-expert-parallel").engine_args.parallel.ep == 1
    )
