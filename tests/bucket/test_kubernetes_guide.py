"""docs/kubernetes.md, run from its own text. A folder stands for each volume."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

import moeconv
from moeconv.testing.synthetic import Synthetic
from tests.bucket.objects import upload
from tests.outputs import run

PAGE = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
KUBERNETES = re.search(r"Kubernetes (1\.\d+)", PAGE)[1]
FILES = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


def container_of(manifest):
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    return container


@pytest.mark.parametrize("name", ["deployment.yaml", "job.yaml"])
def test_a_manifest_is_valid_and_a_fault_in_it_is_not(name):
    manifest = yaml.safe_load(FILES[name])
    validate(manifest, KUBERNETES, strict=True)
    for fault in ({"args": [4]}, {"envs": []}):
        planted = yaml.safe_load(FILES[name])
        container_of(planted).update(fault)
        with pytest.raises(ValidationError):
            validate(planted, KUBERNETES, strict=True)


def test_the_guide_leads_from_a_checkpoint_to_a_deployment_that_passes(bucket, tmp_path):
    def here(text):
        return text.replace("s3://models", bucket).replace("@/launch/", f"@{tmp_path}/")

    def ran(words):
        program, *arguments = map(here, words)
        assert program == "moeconv"
        return run(*arguments, cwd=tmp_path)

    source = Synthetic("fp8_block", experts=4, hidden=256, intermediate=512).write(tmp_path / "m")
    upload(source, f"{bucket}/checkpoint")
    (file := tmp_path / "deployment.yaml").write_text(here(FILES["deployment.yaml"]))
    before, in_ci = map(shlex.split, re.findall(r"^moeconv check .*", PAGE, re.MULTILINE))
    checked = ran(before)
    assert checked.returncode == 0, checked.stdout + checked.stderr

    job = container_of(yaml.safe_load(FILES["job.yaml"]))
    converted = ran([*job["command"], *job["args"]])
    assert converted.returncode == 0, converted.stderr
    printed = converted.stdout.partition("Serve with:\n")[2]
    expected = yaml.safe_load(file.read_text())
    container_of(expected).update(yaml.safe_load(here(FILES["added"])))
    assert yaml.safe_load(printed) == expected
    validate(expected, KUBERNETES, strict=True)

    for text, status in (
        (printed, 0),
        (printed.replace('"4"', '"2"'), 1),
        (printed.replace("shards-tp4", "nowhere"), 2),
    ):
        file.write_text(text)
        checked = ran(in_ci)
        assert checked.returncode == status, checked.stdout + checked.stderr


def test_a_buckets_url_replaces_the_model_but_no_single_file(bucket, tmp_path):
    source = Synthetic("fp8_block", experts=4, hidden=256, intermediate=256).write(tmp_path / "m")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    template = f"--chat-template {source}/chat_template.jinja"
    made = moeconv.shard(
        out=bucket, launch=f"vllm serve {source} {template}", gpu="H200", workers=1
    )
    assert made.standalone_command.startswith(f"vllm serve {bucket} {template} ")
