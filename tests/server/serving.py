"""One case: its server is started, sent its mode's requests, asked a few prompts, and stopped."""

import contextlib
import json
import shlex
import tempfile
from dataclasses import dataclass

from tests.server import launch
from tests.server.servers import Answers, Failed, Processes, Server


@dataclass(frozen=True)
class Served:
    answers: Answers | None
    log: str
    failure: str = ""


def serve(case, command, log):
    log.unlink(missing_ok=True)
    flags = shlex.join([*launch.SMALL[case.engine], *case.flags])
    command = f"OMP_NUM_THREADS=1 SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK=0 {command} {flags}"
    patches = [case.fault] if case.fault else []
    if case.mode == "sleep":
        command = f"VLLM_SERVER_DEV_MODE=1 {command}"  # for its routes
        patches.append("own_gpu")  # vLLM asserts that more is free after a sleep
    try:
        with contextlib.ExitStack() as stack:
            if case.mode == "preload":
                command = _preload(command, log, stack)
            server = stack.enter_context(Server(command, log, case.ranks, patches))
            server.wait()
            if case.mode == "sleep":
                _sleep_and_reload(server, launch.model_of(command))
            return Served(server.answers(), log.read_text(errors="replace"))
    except Failed as failure:
        return Served(None, log.read_text(errors="replace"), str(failure))


def _preload(command, log, stack):
    """Starts vLLM's daemon, and returns the command that takes its weights."""
    sockets = stack.enter_context(tempfile.TemporaryDirectory())
    variables, (program, _, *words) = launch.split_command(command)
    words = [program, "preload", "--model", *words, "--weight-cache-socket-dir", sockets]
    daemon = stack.enter_context(Processes([(variables, words)], log))
    daemon.wait_for(lambda: "Weight cache daemon READY" in daemon.log)
    extra = shlex.quote(json.dumps({"socket_dir": sockets, "fallback": False}))
    return f"{command} --load-format ipc_cache --model-loader-extra-config {extra}"


def _sleep_and_reload(server, model):
    """First a sleep that keeps the weights, and then one that discards them."""
    requests = {
        "vllm": (
            ("/sleep?level=1", {}),
            ("/wake_up", {}),
            ("/sleep?level=2", {}),
            ("/wake_up?tags=weights", {}),
            ("/collective_rpc", {"method": "reload_weights"}),
            ("/wake_up?tags=kv_cache", {}),
        ),
        "sglang": (
            ("/release_memory_occupation", {"tags": ["kv_cache"]}),
            ("/resume_memory_occupation", {"tags": ["kv_cache"]}),
            ("/release_memory_occupation", {}),
            ("/resume_memory_occupation", {}),
            ("/update_weights_from_disk", {"model_path": model}),
        ),
    }
    for path, body in requests[server.engine]:
        server.post(path, body)
