import os
import shutil

import pytest

from moeconv.testing.synthetic import Synthetic
from tests.bucket.servers import close_environment

close_environment()  # no test may reach a cloud, or ask for its credentials
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
if not shutil.which("nvidia-smi"):  # with no kernel to run, a build would only waste minutes
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"

# It compiles for minutes. scripts/test-launcher names it, which overrides this.
collect_ignore = ["launcher"]

# What --quick runs: some of every folder, in about 100 CPU seconds, with no exporter, Ray or
# compiler. Only these files are imported, and pytest stops at a name that no longer exists.
QUICK = """
    api/test_nodes.py
    api/test_plan.py
    api/test_rerun.py::test_a_changed_source_is_never_mixed_in
    api/test_rerun.py::test_a_full_disk_exits_3_and_the_run_resumes
    api/test_rerun.py::test_ctrl_c_stops_the_run_and_keeps_its_work
    api/test_rerun.py::test_ranks_are_added_to_an_output_until_it_equals_a_full_run
    checkpoint/test_refusals.py
    checks/test_kernel_synthetic.py
    checks/test_planted_faults.py
    checks/test_served_model.py
    checks/test_source_damage.py::test_a_hole_inside_one_matrix_is_refused_or_recorded
    cli/test_arguments.py
    cli/test_cli.py::test_a_usage_error_names_what_was_typed
    cli/test_cli.py::test_help_and_conversion_import_no_heavy_library
    cli/test_cli.py::test_the_demo_shards_704_at_tp_4_and_verifies_it
    cli/test_reference.py
    engines/test_configs.py
    engines/test_launch.py
    engines/test_matching.py
    engines/test_plugins.py
    engines/test_shared_check.py
    hub/test_pull.py
    hub/test_source.py::test_shard_gives_the_bytes_of_a_local_run_and_records_the_commit
    io
    kernels/test_routing.py
    layouts
    runtime/test_processes.py::test_progress_arrives_during_a_unit_and_results_in_order
    runtime/test_workers.py
    shards/test_load.py
    shards/test_old_shards.py::test_a_release_s_shards_that_no_kernel_launches_still_verify_and_merge
    test_architecture.py::test_imports_point_one_way
    test_problems.py
    test_promises.py
    transforms
"""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the one-minute tier")


def pytest_configure(config):
    if config.getoption("--quick"):
        os.environ["MOECONV_TEST_QUICK"] = "1"  # tests.producers then refuses to export
        if config.args_source is not config.ArgsSource.ARGS:
            config.args = [f"{config.rootpath}/tests/{name}" for name in QUICK.split()]


@pytest.fixture
def source(tmp_path):
    folder = Synthetic("nvfp4", experts=10, hidden=256, intermediate=704, layers=3).write(
        tmp_path / "model"
    )
    (folder / "tokenizer.json").write_text("{}")
    (folder / "README.md").write_text("# The model\n")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
