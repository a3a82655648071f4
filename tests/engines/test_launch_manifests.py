"""Launches that are Kubernetes manifests, with one worker or several."""

import json
import re
import shlex
import textwrap

import pytest
import yaml

import moeconv
from moeconv import Refusal
from tests.engines.harness.models import Recipe

WHOLE = Recipe("nvfp4", intermediate=256, quantized=())
VARIABLE = {"name": "MOECONV_SHARDS", "value": "/out"}
SECRET = "s3cr3tValue"

GROUP = """
# Two pods of one GPU each.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: wide}
spec:
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      spec:
        initContainers:
        - {name: fetch, image: "vllm/vllm-openai:v0.33.0", command: [hf, download, m]}
        - {name: proxy, image: proxy, args: [--vllm-port=8200]}
        containers:
        - name: engine
          image: vllm/vllm-openai:v0.33.0
          command: [/bin/bash, -lc]
          args:
          - |
            # It's the pod's first rank.
            FIRST=$(( ${LWS_WORKER_INDEX:-0} * LOCAL ))
            exec vllm serve m -ep -dp $((LWS_GROUP_SIZE * LOCAL)) -tp $(TP) \\
              --data-parallel-start-rank $FIRST --host $ADDRESS
          env:
          - {name: LOCAL, value: "2"}
          - {name: TP, valueFrom: {configMapKeyRef: {name: sizes, key: tp}}}
          - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          - {name: UCX_MEMTYPE_CACHE, value: "n"}
          startupProbe: {exec: {command: [pgrep, vllm, serve]}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: sizes}
data: {tp: "1"}
"""

MOUNTED = """
kind: ConfigMap
metadata: {name: settings}
data:
  engine: "model-path: m\\ntp-size: 4\\nep-size: 2\\ndp-size: 2\\nenable-dp-attention: true"
---
kind: DynamoGraphDeployment
metadata: {name: graph}
spec:
  components:
  - name: frontend
    podTemplate: {spec: {containers: [{name: main, command: [python3, -m, dynamo.frontend]}]}}
  - name: worker
    podTemplate:
      spec:
        volumes: [{name: v, configMap: {name: settings, items: [{key: engine, path: a.yaml}]}}]
        containers:
        - name: main
          command: [python3]
          args: [-m, dynamo.sglang, --config, /etc/engine/a.yaml]
          volumeMounts: [{name: v, mountPath: /etc/engine/}]
"""


def graph(prefill, decode):
    services = {
        name: {"extraPodSpec": {"mainContainer": {"args": [f"python3 -m dynamo.vllm {flags}"]}}}
        for name, flags in (("prefill", prefill), ("decode", decode))
    }
    spec = {"envs": [{"name": "M", "value": "m"}], "services": services}
    document = {"kind": "DynamoGraphDeployment", "metadata": {"name": "graph"}, "spec": spec}
    return yaml.dump(document, sort_keys=False)


def mappings(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from mappings(item)


@pytest.fixture
def planned(model):
    return lambda launch: moeconv.plan(model(WHOLE).folder, "/out", launch=launch, gpu="B200")


@pytest.mark.parametrize(
    ("manifest", "sizes"),
    [
        (GROUP, (1, 4)),
        (MOUNTED, (2, 2)),
        ("image: vllm/vllm-openai\nargs: [m, -tp, '2']", (2, 1)),
        ("  - name: a\n    command: [sglang, serve]\n    args: [--model=m, --tp, 4]", (4, 1)),
        (
            "command: [vllm, serve, m, '-tp=$(B)', '$(C)']\n"
            "env: [{name: A, value: '2'}, {name: B, value: $(A)}, {name: C, value: -ep}]",
            (1, 2),
        ),
        (json.dumps({"kind": "List", "items": [{"args": ["vllm", "serve", "m"]}]}), (1, 1)),
    ],
    ids=["group", "mounted", "entry point", "container", "references", "json"],
)
def test_a_manifest_gains_one_variable_and_nothing_else(planned, tmp_path, manifest, sizes):
    (file := tmp_path / "a.yaml").write_bytes(manifest.replace("\n", "\r\n").encode("utf-8-sig"))
    made = planned(f"@{file}")
    assert (made.manifest.moe_tp, made.manifest.moe_ep) == sizes
    printed = list(yaml.safe_load_all(made.serve_command))
    (worker,) = (each for each in mappings(printed) if VARIABLE in each.get("env", ()))
    worker["env"].remove(VARIABLE)
    if not worker["env"]:
        del worker["env"]
    assert printed == list(yaml.safe_load_all(manifest))
    assert planned(made.serve_command).serve_command == made.serve_command
    assert "MOECONV_SHARDS" not in planned(made.serve_command).standalone_command


def test_an_image_gives_the_release_and_a_string_keeps_its_quotes(planned):
    made = planned(GROUP)
    assert (made.engine_version, made.engine_version_from) == ("0.33.0", "image")
    assert 'value: "n"' in made.serve_command  # bare, Kubernetes would read it as false


@pytest.mark.parametrize(
    ("given", "printed"),
    [
        (
            "{command: [vllm, serve], args: [m, --revision, v1, --port, $(PORT)]}",
            "{command: [vllm, serve], args: [/out, --port, $(PORT), NAMED]}",
        ),
        ("{command: [vllm, serve, m]}", "{command: [vllm, serve, /out], args: [NAMED]}"),
        (
            "{image: vllm/vllm-openai, args: [--model=m]}",
            "{image: vllm/vllm-openai, args: [--model=/out, NAMED]}",
        ),
        (
            "{command: [sh, -c, vllm serve m]}",
            '{command: [sh, -c, "vllm serve /out --served-model-name m --load-format moeconv"]}',
        ),
    ],
)
def test_the_standalone_form_changes_a_containers_own_words(planned, given, printed):
    printed = printed.replace("NAMED", "--served-model-name, m, --load-format, moeconv")
    assert yaml.safe_load(planned(given).standalone_command) == yaml.safe_load(printed)


def test_a_containers_environment_bears_on_the_kernel(model):
    source = model(Recipe("fp8_block", intermediate=256, quantized=())).folder
    launch = "command: [vllm, serve, m]\nenv: [{name: VLLM_USE_DEEP_GEMM, value: '1'}]"
    assert moeconv.plan(source, launch=launch, gpu="H200").launch.kernel == "deep_gemm"


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (GROUP.partition("---")[0], "set TP in --launch"),
        ("command: [vllm, serve, m, -tp, '${TP}']", "set TP in --launch"),
        ("kind: Service", "no command that moeconv knows"),
        (f"a: [{SECRET}\nb: }}", "not valid YAML, at line"),
        ("a: &a [*a]", "aliases written out"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("services: {a: {image: vllm/vllm-openai, command: m}}", "not written as Kubernetes"),
        (graph("--model a", "--model b"), "serve different models.*#prefill"),
        (graph("--model m", "--model m -tp $N"), "For the worker decode: .* as \\$N"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused(planned, manifest, message):
    with pytest.raises(Refusal, match=message) as refused:
        planned(manifest)
    assert SECRET not in str(refused.value)


@pytest.mark.parametrize(
    "part",
    [
        "env: [{name: HF_TOKEN, value: @@}]",
        "env: [{name: ENDPOINT, value: 'https://me:@@@host'}]",
        "args: [--api-key, @@, --hf-token=@@]",
        """args: [--additional-config, '{"password": "@@"}']""",
        "args: [--api-key, $(K)]\nenv: [{name: K, value: @@}]",
        "args: [--api-key, $(K)]\nenv: [{name: J, value: @@}, {name: K, value: $(J)}]",
        "env: [{name: K, value: @@}, {name: HF_TOKEN, value: $(K)}]",
        "command: [sh, -c, 'J=$K; vllm serve m --api-key $J']\nenv: [{name: K, value: @@}]",
        "command: [sh, -c, 'export HF_TOKEN=@@; vllm serve m']",
        "command: [sh, -c, 'vllm serve m --api-key $K']\nenv: [{name: K, value: @@}]",
        "readinessProbe: {httpGet: {httpHeaders: [{name: Authorization, value: @@}]}}",
        "livenessProbe: {exec: {command: [check, --api-key, @@]}}",
        "lifecycle: {preStop: {exec: {command: [redis-cli, -a, @@]}}}",
        "lifecycle: {preStop: {exec: {command: [sh, -c, 'drain --token @@']}}}",
        "env: [{name: REGISTRY_CREDENTIALS, value: 'bob:@@'}]",
        "settings: {apiKey: @@, variables: {HF_TOKEN: @@}, extraArgs: [--token, @@]}",
        "annotations: {example.com/secret: @@, checksum/a: 'https://me:@@@host'}",
        """annotations: {last-applied-configuration: '{"args":["--api-key","@@"]}'}""",
        '---\nkind: ConfigMap\ndata: {a.yaml: "args:\\n- --api-key\\n- @@"}',
        "# HF_TOKEN=@@",
        "---\nkind: Secret\nstringData: {a: @@}",
        "---\nkind: ConfigMap\ndata: {a.yaml: 'api-key: @@'}",
        "---\nkind: ConfigMap\ndata: {HF_TOKEN: @@}",
        "env: [{name: HF_TOKEN, valueFrom: {configMapKeyRef: {name: c, key: a}}}]\n"
        "---\nkind: ConfigMap\nmetadata: {name: c}\ndata: {a: @@}",
        "---\nname: sidecar\nargs: [--token, @@]\nenv: [{name: A_PASSWORD, value: @@}]",
    ],
)
def test_no_secret_is_printed(planned, caplog, part):
    start = "" if part.startswith("command") else "command: [vllm, serve, m]\n"
    made = planned(start + part.replace("@@", SECRET))
    assert SECRET not in json.dumps(made.to_json()) + caplog.text
    assert planned(made.serve_command).serve_command == made.serve_command
    for each in mappings(list(yaml.safe_load_all(made.serve_command))):
        if source := each.get("secretKeyRef"):
            assert re.search(f"{source['name']}, with .*{source['key']}", str(made.launch.notes))


@pytest.mark.parametrize(
    "words",
    [
        ["check", "--api-key", "@@", "http://localhost/health", "--token", "$(KEY)"],
        ["curl", "-H", "Authorization: Bearer @@", "localhost"],
        ["sh", "-c", "check --api-key @@ localhost || exit 1"],
    ],
)
def test_a_probe_loses_only_its_secret_and_the_note_says_what_follows(planned, words):
    probe = {"exec": {"command": words}}
    manifest = json.dumps({"command": ["vllm", "serve", "m"], "livenessProbe": probe})
    made = planned(manifest.replace("@@", SECRET))
    assert json.loads(made.serve_command.replace("REDACTED", "@@"))["livenessProbe"] == probe
    assert re.search("REDACTED. A probe .* may fail", str(made.launch.notes))


def test_references_to_secrets_stay(planned):
    container = {
        "command": ["vllm", "serve", "m", "--api-key", "$(KEY)"],
        "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "own", "key": "a"}}}],
        "envFrom": [{"secretRef": {"name": "hf-token-secret"}}],
        "annotations": {
            "checksum/secret": "abc123",
            "vault.hashicorp.com/agent-inject-secret-hf": "kv/data/hf",
            "vault.hashicorp.com/agent-inject-template-hf": '{{ with secret "kv/data/hf" }}\n'
            'export HF_TOKEN="{{ .Data.data.token }}"\n{{ end }}',
            "nginx.ingress.kubernetes.io/auth-secret": "basic",
        },
    }
    printed = yaml.safe_load(planned(yaml.dump(container)).serve_command)
    assert printed == container | {"env": [*container["env"], VARIABLE]}


@pytest.mark.parametrize(
    ("decode", "backend"),
    [("-dp 4 -ep", "trtllm"), ("-dp 4 -ep --moe-backend flashinfer_cutlass", "portable")],
)
def test_prefill_and_decode_share_shards(model, out, decode, backend):
    launch = graph("--model $M -dp 2 -ep", f"--model $M {decode}")
    made = moeconv.shard(model(WHOLE).folder, out, launch=launch, gpu="B200", verify=False)
    assert (made.manifest.backend, made.manifest.moe_ep) == (backend, 4)
    workers = made.to_json()["launch"]["workers"]
    assert {w["name"]: (w["moe_ep"], w["served"]) for w in workers} == {
        "prefill": (2, True),
        "decode": (4, True),
    }
    assert made.serve_command.count("MOECONV_SHARDS") == 2


def test_workers_that_cannot_share_are_each_planned_and_the_advice_works(model, planned, tmp_path):
    (file := tmp_path / "a.yaml").write_text(graph("--model m -tp 2", "--model m -dp 2 -ep"))
    made = planned(f"@{file}")
    assert [(w.name, w.moe_tp, w.served) for w in made.launch.workers] == [
        ("prefill", 2, True),
        ("decode", 1, False),
    ]
    assert made.serve_command.count("MOECONV_SHARDS") == 1
    source, options = model(WHOLE).folder, {"gpu": "B200", "verify": False}
    with pytest.raises(Refusal, match="One output cannot serve every worker") as refused:
        moeconv.shard(source, tmp_path / "both", launch=f"@{file}", **options)
    assert not (tmp_path / "both").exists()
    words = shlex.split(refused.value.remedy.replace(",", "").removesuffix("."))
    choices = [word for word in words if word.startswith("@")]
    shards = [moeconv.shard(source, tmp_path / c[-3:], launch=c, **options) for c in choices]
    assert [each.manifest.moe_tp for each in shards] == [2, 1]
    with pytest.raises(Refusal, match="Choose from prefill, decode"):
        planned(f"@{file}#other")


def test_an_alias_is_changed_only_where_it_was_chosen(planned, tmp_path):
    manifest = """
    - {name: first, env: &shared [{name: A, value: b}], command: [vllm, serve, m]}
    - {name: second, env: *shared, command: [vllm, serve, m, -tp, "2"]}
    """
    (file := tmp_path / "a.yaml").write_text(textwrap.dedent(manifest))
    first, second = yaml.safe_load(planned(f"@{file}#sec").serve_command)
    assert VARIABLE in second["env"] and VARIABLE not in first["env"]


def test_a_script_may_start_both(planned):
    script = "A=1 vllm serve m -dp 2 -ep &\nvllm serve m -dp 4 -ep\n"
    assert planned(script).serve_command.count("MOECONV_SHARDS=/out ") == 2
