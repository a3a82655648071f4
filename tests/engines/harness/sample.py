"""What every release of an engine must pass. The release's own code gives each right answer."""

import ast
import contextlib
import functools
import importlib
import logging
import traceback
from dataclasses import dataclass, replace
from importlib.metadata import distribution, version
from unittest import mock

import pytest
from packaging.specifiers import SpecifierSet

import moeconv
from moeconv.engines import serving
from tests.engines.harness import device, kernels, known_answers, launches
from tests.engines.harness.bare_models import BARE_FAMILIES
from tests.engines.harness.models import Recipe, name
from tests.engines.harness.pasted import parse_launch

NVFP4 = Recipe("nvfp4", intermediate=352, quantized=())  # at TP 2, Gemma 4's 176 columns a rank
UNTIED = Recipe("nvfp4", intermediate=256, up_to_gate=1.5, quantized=())
FP8_BLOCK = Recipe("fp8_block", intermediate=384, quantized=())
MXFP8 = Recipe("mxfp8", intermediate=320, quantized=())
GPT_OSS = Recipe("mxfp4", "gpt_oss", intermediate=320, hidden=320)
# What the engines stop with when they cannot split or lay out a tensor.
STOPS = (AssertionError, NotImplementedError, RuntimeError, ValueError)
UNDOING = "moeconv: undoing"


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    flags: str
    arch: str = "sm100"
    doubted: bool = False  # whether the verdict may be "unknown": only a real kernel could tell
    cause: str = ""  # words of the refusal, if some output is refused in some release

    def __str__(self):
        recipe = self.recipe
        model = f"{recipe.family}-{recipe.dialect}-{recipe.intermediate}x{recipe.hidden}"
        untied = "" if recipe.up_to_gate == 1 else "-untied"
        return f"{model}{untied}-{self.arch}{self.flags}".replace(" ", "_")


def whole_blocks(dialect, family="qwen3_moe", hidden=256):
    """At TP 2 it needs no padding, so a stock load slices where moeconv does."""
    return Recipe(dialect, family, intermediate=512, hidden=hidden, quantized=())


def defines(patch):
    """By the source, as some of these modules cannot be imported without a GPU."""
    path = distribution(patch.module.partition(".")[0]).locate_file(patch.module.replace(".", "/"))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    nodes = [ast.parse(file.read_text())] if file.exists() else []
    for part in patch.name.split("."):
        nodes = [node for outer in nodes for node in outer.body if vars(node).get("name") == part]
    return bool(nodes)


class ReleaseTests:
    """Each engine's folder has a subclass, which also makes the engine's `parser()`."""

    engine: str
    rank: object  # the engine's module of the harness
    kernel_class: type  # through which the loader asks for the known answer
    backend_flag: str
    two_ranks: str
    cases: tuple[Case, ...]  # these are converted and loaded
    choices: tuple[Case, ...]  # of these, only the engine's choice of kernel is asked
    syntax: object
    model_words: str  # all that its parser requires

    def pytest_generate_tests(self, metafunc):
        for argument, values in ("case", self.cases), ("choice", self.choices):
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, values, ids=str)

    @pytest.fixture
    def warned(self):
        """Not caplog, whose handler SGLang removes."""
        logger = logging.getLogger(f"{self.engine}.moeconv")
        with mock.patch.object(logger, "warning") as warning:
            yield warning

    def command(self, model, case):
        return launches.command_for(self.engine, model(case.recipe).folder, case.flags)

    def error(self, model, case, command):
        ranks = parse_launch(self.command(model, case)).engine_args.parallel.ranks
        bare = case.recipe.family in BARE_FAMILIES
        steps = self.rank.only_experts_laid_out() if bare else contextlib.nullcontext()
        with device.on(case.arch), steps:
            calls = [self.rank.kernel_calls(command, rank) for rank in range(ranks)]
        return kernels.error(model(case.recipe), calls)

    def outcome(self, model, case, command):
        try:
            error = self.error(model, case, command)
        except STOPS as stop:
            # Only the load may stop, and not for want of a stand-in.
            steps = {frame.name for frame in traceback.extract_tb(stop.__traceback__)}
            if not steps & {"create_engine_config", "get_model"} or "needs a GPU" in str(stop):
                raise
            print(f"{command}: {stop!r}")
            return "refuses"
        print(f"{command}: an error of {error:.2g}")
        return "right" if error < 1e-5 else "wrong"

    def options(self, model, case):
        return {"launch": self.command(model, case), "arch": case.arch}

    def shard(self, model, case, out, **options):
        options |= self.options(model, case)
        return moeconv.shard(out=out, verify=False, workers=1, **options)

    def unless_refused(self, model, case, out, convert):
        """A refusal must be for a fault that no padding mends, and come before any writing."""
        try:
            return convert()
        except moeconv.Refusal as refusal:
            whole = replace(case, recipe=replace(case.recipe, intermediate=512))
            outcome = self.outcome(model, whole, self.command(model, whole))
            assert outcome != "right" and not out.exists(), refusal
            assert case.cause and case.cause in str(refusal)

    def test_the_release_is_one_that_moeconv_knows(self):
        known = [engine.release for engine in serving.releases_of(self.engine)]
        assert version(self.engine) in known

    def test_an_ordinary_model_starts(self, model):
        case = Case(whole_blocks("nvfp4"), f"{self.backend_flag} flashinfer_trtllm")
        assert self.error(model, case, self.command(model, case)) < 1e-5

    def test_the_kernel_is_the_one_that_it_picks(self, model, choice):
        command = self.command(model, choice)
        with device.on(choice.arch):
            picked = self.rank.chosen_kernel(command, rank=0)
        assert picked in moeconv.plan(launch=command, arch=choice.arch).launch.kernel.split(" or ")

    def test_the_verdict_is_what_a_stock_load_does(self, model, case, out):
        if case.recipe is UNTIED:  # only a conversion reads the scales
            made = self.shard(model, case, out)
        else:
            plan = functools.partial(moeconv.plan, **self.options(model, case))
            made = self.unless_refused(model, case, out, plan)
        if made:
            outcome = self.outcome(model, case, self.command(model, case))
            said = made.launch.stock
            assert said == outcome or (case.doubted and said == "unknown"), made.launch.stock_reason

    @pytest.mark.parametrize("backend", [None, "portable"], ids=["kernel_ready", "portable"])
    def test_shards_give_the_sources_output(self, model, case, out, backend, warned):
        """Under the source's name, where that is printed, and in its place."""
        convert = functools.partial(self.shard, model, case, out, backend=backend)
        if case.recipe is UNTIED and backend:
            with pytest.raises(moeconv.Refusal, match=case.cause):
                convert()
        elif made := self.unless_refused(model, case, out, convert):
            for command in {made.serve_command, made.standalone_command}:
                assert self.error(model, case, command) < 1e-5, command
            assert UNDOING not in str(warned.mock_calls)  # the tables foresaw this release's layout

    def test_so_does_a_padded_checkpoint(self, model, case, out):
        convert = functools.partial(moeconv.pad, out=out, **self.options(model, case))
        if made := self.unless_refused(model, case, out, convert):
            assert self.error(model, case, made.serve_command) < 1e-5

    def test_both_kinds_of_command_are_tried(self, model):
        planned = moeconv.plan(**self.options(model, Case(whole_blocks("nvfp4"), self.two_ranks)))
        assert planned.serve_command.startswith("MOECONV_SHARDS=")
        assert "MOECONV_SHARDS" not in planned.standalone_command

    def test_shards_for_another_kernel_have_their_layout_undone(self, model, sharded, warned):
        made = sharded(NVFP4, engine=self.engine, tp=2, backend="cutlass")
        command = made.serve_command.replace("flashinfer_cutlass", "flashinfer_trtllm")
        calls = [self.rank.kernel_calls(command, rank) for rank in range(2)]
        assert calls[0][0].kernel.startswith("trtllm") and UNDOING in str(warned.mock_calls)
        assert kernels.error(model(NVFP4), calls) < 1e-5

    @pytest.mark.parametrize(
        ("recipe", "kernel"),
        [
            (whole_blocks("nvfp4"), "trtllm"),
            (NVFP4, "cutlass"),
            (FP8_BLOCK, "trtllm"),
            (GPT_OSS, "trtllm"),
        ],
        ids=name,
    )
    def test_the_known_answer_is_asked_and_given(self, sharded, recipe, kernel):
        command = sharded(recipe, engine=self.engine, tp=2, backend=kernel).serve_command
        known_answers.check_passes(self.rank.started, self.kernel_class, command, 1, kernel)

    def test_it_has_what_its_patches_wrap(self):
        """A missing name is passed over in silence."""
        for patch in importlib.import_module(f"moeconv.serve.{self.engine}.patches").PATCHES:
            assert defines(patch) or version(self.engine) not in SpecifierSet(patch.releases), patch
            assert not defines(replace(patch, name=f"{patch.name}_gone"))

    def test_no_flag_is_taken_for_another(self):
        launches.assert_flags_are_told_apart(self.syntax, self.parser())

    def test_no_flag_that_it_takes_is_called_a_mistake(self):
        parser = self.parser()
        for wrong, right in self.syntax.mistaken.items():
            complete = " " in right or right.startswith("--enable")
            value = "" if complete else "triton" if "backend" in right else 2
            assert parser.parse_args(
                f"{self.model_words} {right.replace('N', '2')} {value}".split()
            )
            with pytest.raises(SystemExit):
                parser.parse_args(f"{self.model_words} {wrong} {value}".split())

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

    def test_a_fault_that_the_tables_lack_would_show(self, model, monkeypatch, out):
        self.plant(monkeypatch, stock_fault=lambda context, kernel: None)
        case = Case(NVFP4, f"{self.two_ranks} {self.backend_flag} flashinfer_cutlass")
        with pytest.raises(AssertionError, match="'right' == 'refuses'"):
            self.test_the_verdict_is_what_a_stock_load_does(model, case, out)
