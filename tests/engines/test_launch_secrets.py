"""No secret of a launch command is repeated, and the printed command still runs as it did."""

import json
import os
import re
import subprocess

import pytest

import moeconv
from moeconv import Refusal
from moeconv.launch.credentials import without_secrets
from tests.engines.harness.models import Recipe

FP8_BLOCK = Recipe("fp8_block", intermediate=256, quantized=())
SECRET = "Zq7x9Wv3"
PROGRAMS = 'show() { printf "%s\\n" "$HF_TOKEN" "$@"; }; vllm() { show "$@"; }; '
PROGRAMS += 'docker() { show "$@"; }; curl() { show "$@"; }; srun() { show "$@"; }; '


def run(command, **environment):
    script, environment = PROGRAMS + command, {"PATH": os.environ["PATH"], **environment}
    return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "command",
    [
        "HF_TOKEN=@@ vllm serve m",
        "export HF_TOKEN='@@'; vllm serve m",
        'AWS_SECRET_ACCESS_KEY="@@" HF_TOKEN=@@ vllm serve m',
        "T=@@; vllm serve m --api-key $T",
        'A=(--port 80); B="--seed 42"; vllm serve m --api-key @@ "${A[@]}" --api-key @@ $B',
        'K=(\n  @@\n  "@@"\n)\nvllm serve m --api-key "${K[@]}"',
        "vllm serve m --hf-token @@",
        ": <<END\nit's text\nEND\nvllm serve m --api-key \\\n  @@",
        'A=(\n  --api-key\n  @@\n)\nvllm serve m "${A[@]}"',
        "vllm serve m --api-key @@ `# why` --port 1 --api-key @@ # why",
        "vllm serve m --hf_token=@@ --api-k '@@'",
        "vllm serve m --api-key \\\n  @@ @@ --port 1",
        "docker run -e HF_TOKEN=@@ --env=VLLM_API_KEY=@@ -eWANDB_API_KEY=@@ x/vllm-openai m",
        'docker run --env "HUGGING_FACE_HUB_TOKEN=@@" x/vllm-openai m',
        "docker login -u me -p @@; vllm serve m",
        "srun --export=ALL,HF_TOKEN=@@,A=b vllm serve m",
        """vllm serve m --kv-transfer-config '{"extra": {"password": "@@", "port": 1}}'""",
        """vllm serve m --additional-config "{\\"apiKey\\":\\"@@\\",\\"a\\":\\"$PATH\\"}" """,
        """vllm serve m --additional-config '{"inner": "{\\"token\\": \\"@@\\"}"}'""",
        "vllm serve m --kv-transfer-config.extra.access_token @@",
        "vllm serve m --otlp-traces-endpoint https://@@@host/v1",
        "vllm serve m --otlp-traces-endpoint 'https://host/v1?sig=@@&a=b'",
        'vllm serve m; curl -H "Authorization: Bearer @@" -H "X-Api-Key: @@" -u @@ url',
        "vllm serve m # it's HF_TOKEN=@@\ncurl -u @@ url",
        ': "${VLLM_API_KEY:=@@}"; vllm serve m --api-key "$VLLM_API_KEY"',
    ],
)
def test_a_variable_takes_a_secrets_place(model, caplog, command):
    def planned(secret):
        launch = command.replace("@@", secret)
        return moeconv.plan(model(FP8_BLOCK).folder, "OUT", launch=launch, gpu="H200")

    made = planned(SECRET)
    assert SECRET not in json.dumps(made.to_json()) + caplog.text
    (name,) = re.findall(r"set (\w+) in the shell", " ".join(made.launch.notes))
    # "1" is too plain to be a secret, so that command is printed whole.
    whole = planned("1").serve_command
    given = {name: "1"} | ({} if name == "HF_TOKEN" else {"HF_TOKEN": ""})
    assert name not in re.findall(r"\$\{(\w+):", whole)
    assert run(made.serve_command, **given).stdout == run(whole, **given).stdout != ""
    assert run(made.serve_command).returncode != 0


@pytest.mark.parametrize(
    "launch",
    [
        "export K=@@; bash -c 'vllm serve m --api-key $K'",
        "A=@@; K=$A bash -c 'export HF_TOKEN=$K; vllm serve m'",
        "docker run -e K=@@ image bash -c 'vllm serve m --api-key $K'",
        """docker run --env=K=@@ image bash -c "vllm serve m --api-key \\$K" """,
    ],
)
def test_a_secret_that_is_passed_to_a_script_in_quotes_is_not_printed(model, launch):
    made = moeconv.plan(
        model(FP8_BLOCK).folder, "OUT", launch=launch.replace("@@", SECRET), gpu="H200"
    )
    assert SECRET not in json.dumps(made.to_json())
    assert made.serve_command.count(':?}"') == 1


def test_scripts_in_quotes_keep_their_words_and_their_own_secrets(model):
    def planned(launch):
        return moeconv.plan(model(FP8_BLOCK).folder, "OUT", launch=launch, gpu="H200")

    def shown(command, **values):
        return run(f"export -f show vllm curl; {command}", KEY="key", **values).stdout

    script = (
        "bash -c 'curl --token {0}; vllm serve m --api-key $KEY'\n"
        "bash -c 'vllm serve m --hf-token {0} --port 1; curl --token {1}'\n"
        "HF_TOKEN={1} bash -c 'curl --token {0}; curl --token $KEY'"
    )
    made = planned(script.format(SECRET, 2 * SECRET))
    assert SECRET not in json.dumps(made.to_json())
    assert "set TOKEN, TOKEN_2 in the shell. Export" in " ".join(made.launch.notes)
    whole = shown(script.format(0, 1))
    assert shown(made.serve_command, TOKEN="0", TOKEN_2="1") == whole and whole.count("serve") == 2
    assert planned(made.serve_command).serve_command == made.serve_command


@pytest.mark.parametrize(
    "name", ["OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"]
)
def test_a_collectors_headers_are_secret_whatever_they_are_named(name):
    headers = f"x-team={SECRET},b={SECRET}"
    command = f"docker run -e {name}={headers} x/vllm-openai m"
    printed, names = without_secrets(command)
    assert SECRET not in printed and names == [name]
    assert run(printed, **{name: headers}).stdout == run(command).stdout != ""


def test_each_secret_has_its_own_variable():
    command = """vllm serve m --api-key one 't w$o' "$API_KEY" --w '{"keys": [12, 34]}'"""
    printed, names = without_secrets(command)
    values = dict(zip(names, ("one", "t w$o", "[12, 34]"), strict=True), API_KEY="three")
    assert run(printed, **values).stdout == run(command, API_KEY="three").stdout


@pytest.mark.parametrize(
    "secret",
    ["hf_" + "aB3" * 11, "sk-proj-" + "aB3" * 11, "ghp_" + "aB3" * 12, "AKIA" + "AB34" * 4],
)
def test_a_token_is_known_by_its_shape(secret):
    assert secret not in without_secrets(f"echo {secret} | login; X={secret} vllm serve m")[0]


@pytest.mark.parametrize("program", ["vllm serve", "python -m sglang.launch_server"])
def test_the_program_is_no_value_of_a_launchers_switch(model, program):
    command = f"launcher --with-token {program} --model m"
    planned = moeconv.plan(model(FP8_BLOCK).folder, "OUT", launch=command, gpu="H200")
    assert planned.standalone_command.startswith(command.replace("--model m", "--model OUT"))
    assert planned.serve_command.endswith(f" {command}")


@pytest.mark.parametrize(
    "setting",
    [
        "REGISTRY_CREDENTIALS=bob:@@",
        "DB_CREDS=@@",
        "DB_PW=@@",
        "GOOGLE_CREDENTIALS_BASE64=@@",
        "AWS_SECRET_ACCESS_KEY=/@@",
        "SLACK_WEBHOOK_URL=https://host/@@",
        "NOTIFY=https://hooks.slack.com/services/T/B/@@",
        "REMOTE=redis://:@@/@@@host",
        "REMOTE=redis://me:12/@@@host:6379/0",
        "REMOTE=https://me:/@@@host",
        "REMOTE=me:@@@host/db",
        "wandb login @@;",
        "wandb login --relogin --host https://host @@;",
        "PEM='-----BEGIN RSA PRIVATE KEY-----\n@@\n-----END RSA PRIVATE KEY-----'",
    ],
)
def test_a_login_or_a_webhook_is_a_secret(setting):
    printed, names = without_secrets(f"{setting} vllm serve m".replace("@@", SECRET))
    assert SECRET not in printed and len(names) == 1 and printed.endswith(" vllm serve m")


@pytest.mark.parametrize(
    "start",
    [
        'HF_TOKEN="${HF_TOKEN:-@@}"',
        ": ${HF_TOKEN=@@};",
        ': ${HF_TOKEN:="@@ @@"};',
        "login ${HF_TOKEN:-@@};",
        "login ${HF_TOKEN:-${OTHER:-@@}};",
        "ssh node 'login ${HF_TOKEN:-@@}';",
    ],
)
def test_a_default_value_is_a_secret(start):
    printed, _ = without_secrets(f"{start} vllm serve m".replace("@@", SECRET))
    assert SECRET not in printed and printed.endswith(" vllm serve m")
    assert subprocess.run(["bash", "-nc", printed]).returncode == 0


@pytest.mark.parametrize(
    "start",
    [
        "A=@@; K=$A;",
        'A=@@; B="${A}"; C=($B); K="${C[@]}";',
        "copy() { K=$A; }; A=@@; copy;",
        "A=@@; K=$A; A=$K;",
        'A=@@; K="${A[@]}";',
        "K=; A=@@; K=$A;",
    ],
)
def test_a_secret_is_followed_through_variables(start):
    rest = ' M=m; vllm serve $M --api-key "$K"'
    printed, names = without_secrets(start.replace("@@", SECRET) + rest)
    assert printed == start.replace("@@", '"${A:?}"') + rest and names == ["A"]


@pytest.mark.parametrize("flags", ['"${K[@]}" --hf-token $J', "$K", "$J"])
def test_an_array_of_keys_is_hidden_however_it_is_read(flags):
    command = f"K=({SECRET}); J=$K; vllm serve m --api-key {flags}"
    assert without_secrets(command) == (command.replace(SECRET, '"${K_2:?}"'), ["K_2"])


@pytest.mark.parametrize(
    "command",
    [
        'HF_TOKEN=$HF_TOKEN vllm serve m --api-key "${KEY}" --hf-token "$(cat file)"',
        "(HF_TOKEN=${HF_TOKEN:-$(cat file)} vllm serve m)",
        'vllm serve m & curl -H "Authorization: Bearer ${KEY}" url/${HF_TOKEN:-${OTHER}}',
        "cat file | docker login --password-stdin host; vllm serve m",
        ': "${HF_TOKEN:?is not set}" ${API_KEY:=$KEY}; [ -z "${HF_TOKEN:-}" ] || vllm serve m',
        'docker run ${HF_TOKEN:+-e HF_TOKEN} x/vllm-openai m; echo "${HF_TOKEN:0:4}"',
        "HF_TOKEN_PATH=/t TOKENIZERS_PARALLELISM=false vllm serve m --hf-token -tp 2",
        "vllm serve m --max-num-batched-tokens 8192 --tokenizer t --ssl-keyfile key.pem",
        """vllm serve m --x '{"eos_token": "</s>", "num_speculative_tokens": 30, "token": null}'""",
        "docker run -u root:root -e HF_TOKEN -v /a/token:/b/token x/vllm-openai@sha256:ab m",
        "apptainer run docker://image@sha256:ab vllm serve m --url https://me:$PASSWORD@host",
        "GOOGLE_APPLICATION_CREDENTIALS=/a/b A_CREDS=$HOME/a B_CREDS=key.json vllm serve m",
        "vllm serve --allow-credentials m --url http://host:80/a@b --x hf://org/repo@v1",
        "I=image:v1@sha256:ab; pip install git+https://me:$TOKEN@host/repo@main; vllm serve m",
        "apptainer run docker://host:5000/a/image:v1@sha256:ab vllm serve m",
        "sglang serve m --kt-max-deferred-experts-per-token 20 --api-server-count 20",
    ],
)
def test_what_is_no_secret_stays(command):
    assert without_secrets(command) == (command, [])


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m --api-key '@@",
        'HF_TOKEN="@@ vllm serve m',
        "vllm serve m \\ --api-key @@",
        "vllm serve m\n--api-key=@@",
        "vllm serve m \N{EM DASH}api-key=@@",
        "vllm serve m --api-key=a @@",
        "vllm serve --api-key a @@ --port 1",
        "vllm serve m -ep HF_TOKEN=@@",
        "vllm serve m --kernel-config {password:@@}",
        'vllm serve m --kernel-config "{\\"token\\": \\"@@\\", \\"a\\": $A}"',
        "vllm serve m --config https://me:@@@host/a.yaml",
        "vllm serve https://me:@@@host/model",
        "sglang serve m '--api_key @@' --tp four",
    ],
)
def test_no_refusal_quotes_a_secret(command):
    with pytest.raises(Refusal) as refused:
        moeconv.plan(launch=command.replace("@@", SECRET), gpu="H200")
    assert SECRET not in str(refused.value)


def test_a_secret_that_moves_out_of_the_config_file_is_replaced(model, tmp_path):
    (file := tmp_path / "a.yaml").write_text(f"model-loader-extra-config: {{secret: {SECRET}}}")
    command = f"vllm serve m --load-format runai_streamer --config {file}"
    planned = moeconv.plan(model(FP8_BLOCK).folder, launch=command, gpu="H200")
    assert SECRET not in json.dumps(planned.to_json())
    assert f'"secret": "{SECRET}"' in run(planned.standalone_command, SECRET=SECRET).stdout


def test_the_note_is_kept_where_pad_has_nothing_to_write(model, out):
    command = f"vllm serve m --api-key {SECRET}"
    made = moeconv.pad(model(FP8_BLOCK).folder, out, launch=command, gpu="H200")
    assert not out.exists() and SECRET not in made.serve_command
    assert "set API_KEY in the shell" in str(made.launch.notes)
