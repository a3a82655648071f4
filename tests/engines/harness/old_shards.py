"""Shards of earlier releases, started by the commands that those releases printed."""

import json

import pytest

from tests.engines.harness import kernels
from tests.engines.harness.models import Recipe
from tests.promises import released

# A split that needs padding, and whole experts.
CASES = [
    (Recipe("nvfp4"), {"tp": 2}),
    (Recipe("fp8_block", intermediate=384), {"tp": 2, "ep": 2}),
]

_SHARD = """
import json, sys, moeconv
assert moeconv.__file__.startswith(sys.argv[1])
for source, out, options in json.loads(sys.argv[2]):
    print(moeconv.shard(source, out, backend="trtllm", verify=False, **options).serve_command)
"""


class OldShardTests:
    engine: str
    rank: object  # the engine's module of the harness

    @pytest.mark.parametrize("commit", released.RELEASES)
    def test_a_release_s_shards_give_the_sources_output(self, model, tmp_path, commit):
        release = released.unpack(commit, tmp_path / "release")
        jobs = [
            (model(recipe).folder, tmp_path / f"out-{number}", options | {"engine": self.engine})
            for number, (recipe, options) in enumerate(CASES)
        ]
        printed = released.run_python(release, _SHARD, release, json.dumps(jobs, default=str))
        for (recipe, _), command in zip(CASES, printed.splitlines(), strict=True):
            calls = [self.rank.kernel_calls(command, rank) for rank in range(2)]
            assert kernels.error(model(recipe), calls) < 1e-5
