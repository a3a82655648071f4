from tests.engines.harness import launches, sglang_rank, sweep


@launches.on_arch(launches.SGLANG, "sm90")
def test_a_published_command_loads(model, tmp_path, published):
    launches.assert_loads_as_stock("sglang", sglang_rank, published, model, tmp_path / "out")


def test_a_printed_command_loads(model, tmp_path):
    sweep.assert_all_load("sglang", sglang_rank, ("sm90",), 20, model, tmp_path)
