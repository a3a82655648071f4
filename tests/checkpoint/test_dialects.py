"""A dialect is one file and one line, and the tables of all of them agree."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moeconv
from moeconv.checkpoint.dialects import DIALECTS, FORMAT_NAMES, SUFFIXES, union
from moeconv.checkpoint.dialects.dialect import Suffix
from moeconv.checkpoint.experts.recognise import recognise
from moeconv.checkpoint.families.family import Stacking
from moeconv.checkpoint.files.weights import read_weights
from moeconv.formats import FORMATS, MXFP4, NVFP4
from moeconv.shards.reading import Shards
from moeconv.stores.store import Folder
from tests.checkpoint.folders import EXPERTS, Source

ACME = """
from moeconv.checkpoint.dialects.dialect import Dialect, Example, Suffix

DIALECT = Dialect(
    methods=("acme",),
    suffixes={
        "q": Suffix("codes", transposable=False, block=16),
        "sf": Suffix("scales", transposable=False),
        "div": Suffix("global_scale", reciprocal=True),
        "act_div": Suffix("input_scale", reciprocal=True),
    },
    format_names={"a4": ("nvfp4",)},
    format_keys=("acme_format",),
    settings={"acme_rounding": ("nearest",)},
    examples={
        "nvfp4": Example(
            {"quant_method": "acme", "acme_format": "A4", "acme_rounding": "nearest"},
            {"codes": "q", "scales": "sf", "global_scale": "div", "input_scale": "act_div"},
        )
    },
)
"""

USE_ACME = """
import moeconv
from pathlib import Path
from moeconv.testing.synthetic import Synthetic

for model_type in ("qwen3_moe", "llama4"):
    folder = Path(model_type)
    source = Synthetic("nvfp4", 2, 256, 192, 2, model_type, dialect="acme").write(folder / "source")
    result = moeconv.shard(source, folder / "out", tp=2, backend="trtllm", verify=False)
    assert result.warnings[1:] == [result.manifest.unservable]  # no engine knows acme
    assert moeconv.verify(folder / "out", source).ok
    moeconv.merge(folder / "out", folder / "merged")
"""


def test_a_new_dialect_is_one_file_and_one_line(tmp_path):
    package = shutil.copytree(Path(moeconv.__file__).parent, tmp_path / "moeconv")
    (package / "checkpoint/dialects/acme.py").write_text(ACME)
    listing = package / "checkpoint/dialects/__init__.py"
    listing.write_text(listing.read_text().replace('"quark",', '"quark", "acme",'))
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", USE_ACME], cwd=tmp_path, env=environment, check=True)

    for model_type in ("qwen3_moe", "llama4"):
        source, merged = (Source(tmp_path / model_type / name) for name in ("source", "merged"))
        assert merged.tensors() == source.tensors()
        assert "unknown expert tensor" in source.refusal()  # without the dialect

        # The divisors were inverted: the input scales are those of ModelOpt's multipliers.
        twin = Source.make(tmp_path / f"{model_type} twin", hidden=256, model_type=model_type)
        found = Shards.open(tmp_path / model_type / "out").manifest.input_scales[EXPERTS]
        expected = twin.shard().manifest.input_scales[EXPERTS]
        assert (found.a1, found.a2) == pytest.approx((expected.a1, expected.a2))


@pytest.mark.parametrize(
    ("dialect", "format"), [(name, f) for name, d in DIALECTS.items() for f in d.examples]
)
def test_every_example_is_read_as_its_format_with_no_warning(tmp_path, dialect, format):
    source = Source.make(tmp_path, format, hidden=512, intermediate=256, dialect=dialect)
    plan = moeconv.plan(source.path, tp=1)
    assert {layer.format for layer in plan.manifest.layers.values()} == {format}
    assert moeconv.inspect(source.path).warnings == []


def test_the_dialects_name_every_format_and_no_other():
    assert {format for formats in FORMAT_NAMES.values() for format in formats} == set(FORMATS)
    assert {format for d in DIALECTS.values() for format in d.examples} == set(FORMATS)


def test_a_dialect_cannot_give_a_known_suffix_another_meaning():
    with pytest.raises(ValueError, match="disagree on 'weight_scale_2'"):
        union([SUFFIXES, {"weight_scale_2": Suffix("global_scale", reciprocal=True)}])


def recognised(source, format=None):
    tensors = read_weights(Folder(source.path)).tensors
    own = {n.removeprefix(f"{EXPERTS}."): e for n, e in tensors.items() if n.startswith(EXPERTS)}
    return recognise(EXPERTS, own, Stacking(), format).format


def test_a_format_added_later_cannot_claim_a_layer_of_a_given_format(source, monkeypatch):
    later = dataclasses.replace(NVFP4, name="later")
    monkeypatch.setattr("moeconv.checkpoint.experts.recognise.FORMATS", {"later": later, **FORMATS})
    assert recognised(source) is later
    assert recognised(source, NVFP4) is NVFP4
    with pytest.raises(moeconv.Refusal, match="has format later, not mxfp4"):
        recognised(source, MXFP4)
