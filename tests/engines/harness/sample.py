"""What every release of an engine must pass. The release's own code gives each right answer."""

import traceback
from dataclasses import dataclass, replace
from importlib.metadata import version

import pytest

import moeconv
from moeconv.engines import serving
from moeconv.launch.command import parse_launch
from tests.engines.harness import device, kernels, launches
from tests.engines.harness.models import Recipe

NVFP4 = Recipe("nvfp4", intermediate=352, quantized=())  # at TP 2, Gemma 4's 176 columns a rank
UNTIED = Recipe("nvfp4", intermediate=256, up_to_gate=1.5, quantized=())
FP8_BLOCK = Recipe("fp8_block", intermediate=384, quantized=())
MXFP8 = Recipe("mxfp8", intermediate=320, quantized=())
GPT_OSS = Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320)
# What the engines stop with when they cannot split or lay out a tensor.
STOPS = (AssertionError, NotImplementedError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    flags: str
    arch: str = "sm100"

    def __str__(self):
        recipe = self.recipe
        model = f"{recipe.family}-{recipe.dialect}-{recipe.intermediate}x{recipe.hidden}"
        untied = "" if recipe.up_to_gate == 1 else "-untied"
        return f"{model}{untied}-{self.arch}{self.flags}".replace(" ", "_")


def whole_blocks(dialect, family="qwen3_moe"):
    return Recipe(dialect, family, intermediate=512, quantized=())


class ReleaseTests:
    """Each engine's folder has a subclass, which also has the fixtures `case` and `choice`."""

    engine: str
    rank: object  # the engine's module of the harness
    backend_flag: str
    two_ranks: str

    def command(self, model, case):
        return launches.command_for(self.engine, model(case.recipe).folder, case.flags)

    def error(self, model, case, command):
        ranks = parse_launch(self.command(model, case)).engine_args.parallel.ranks
        with device.on(case.arch):
            calls = [self.rank.kernel_calls(command, rank) for rank in range(ranks)]
        return kernels.error(model(case.recipe), calls)

    def outcome(self, model, case, command):
        try:
            error = self.error(model, case, command)
        except STOPS as stop:
            # Only the load may stop, and not for want of a stand-in.
            steps = {frame.name for frame in traceback.extract_tb(stop.__traceback__)}
            if "get_model" not in steps or "needs a GPU" in str(stop):
                raise
            print(f"{command}: {stop!r}")
            return "refuses"
        print(f"{command}: an error of {error:.2g}")
        return "right" if error < 1e-5 else "wrong"

    def shard(self, model, case, out, **options):
        options |= {"launch": self.command(model, case), "arch": case.arch}
        return moeconv.shard(out=out, verify=False, workers=1, **options)

    def test_the_release_is_one_that_moeconv_knows(self):
        known = [engine.release for engine in serving.releases_of(self.engine)]
        assert version(self.engine) in known

    def test_an_ordinary_model_starts_and_the_plugin_has_no_complaint(self, model, caplog):
        case = Case(whole_blocks("nvfp4"), f"{self.backend_flag} flashinfer_trtllm")
        assert self.error(model, case, self.command(model, case)) < 1e-5
        assert not [record for record in caplog.records if "moeconv" in record.name]

    def test_the_kernel_is_the_one_that_it_picks(self, model, choice):
        command = self.command(model, choice)
        with device.on(choice.arch):
            picked = self.rank.chosen_kernel(command, rank=0)
        assert picked in moeconv.plan(launch=command, arch=choice.arch).launch.kernel.split(" or ")

    def test_the_verdict_is_what_a_stock_load_does(self, model, case, tmp_path):
        said = self.shard(model, case, tmp_path / "out").launch
        assert said.stock == self.outcome(model, case, self.command(model, case)), said.stock_reason

    def test_shards_give_the_sources_output(self, model, case, tmp_path):
        made = self.shard(model, case, tmp_path / "out")
        assert made.manifest.kernel_ready
        assert self.error(model, case, made.serve_command) < 1e-5

    def test_portable_shards_are_right_or_rightly_refused(self, model, case, tmp_path):
        if case.recipe is UNTIED:
            with pytest.raises(moeconv.Refusal, match="gate and up have different global scales"):
                self.shard(model, case, tmp_path / "out", backend="portable")
        else:
            made = self.shard(model, case, tmp_path / "out", backend="portable")
            assert self.error(model, case, made.serve_command) < 1e-5

    def test_a_padded_checkpoint_is_right_or_rightly_refused(self, model, case, tmp_path):
        command, out = self.command(model, case), tmp_path / "out"
        try:
            padded = moeconv.pad(out=out, launch=command, arch=case.arch).serve_command
        except moeconv.Refusal as refusal:
            # Only a fault that no size mends will do: these are as wrong with whole blocks.
            whole = replace(case, recipe=replace(case.recipe, intermediate=512))
            assert self.outcome(model, whole, self.command(model, whole)) == "wrong", refusal
            assert "global scales" in str(refusal) and not out.exists()
        else:
            assert self.error(model, case, padded) < 1e-5

    def plant(self, monkeypatch, **entries):
        """In the tables of this release alone."""
        here = self.engine, version(self.engine)
        planted = [
            replace(each, **entries) if (each.name, each.release) == here else each
            for each in serving.RELEASES
        ]
        monkeypatch.setattr(serving, "RELEASES", tuple(planted))

    def test_a_wrong_kernel_in_the_tables_would_show(self, model, monkeypatch):
        self.plant(monkeypatch, kernels=lambda context: ("marlin",))
        choice = Case(whole_blocks("nvfp4"), self.two_ranks)
        with pytest.raises(AssertionError, match=r"in \['marlin'\]"):
            self.test_the_kernel_is_the_one_that_it_picks(model, choice)

    def test_a_fault_that_the_tables_lack_would_show(self, model, monkeypatch, tmp_path):
        self.plant(monkeypatch, stock_fault=lambda context, kernel: None)
        case = Case(NVFP4, f"{self.two_ranks} {self.backend_flag} flashinfer_cutlass")
        with pytest.raises(AssertionError, match="'right' == 'refuses'"):
            self.test_the_verdict_is_what_a_stock_load_does(model, case, tmp_path)
