"""A real server on loopback: started, asked a few prompts, and stopped."""

import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

from tests.server import launch
from tests.server.cases import SLEEP_REQUESTS

_random = random.Random(0)
# The longest reaches the kernels that an engine keeps for large batches.
PROMPTS = [[_random.randrange(3, 256) for _ in range(length)] for length in (6, 40, 200)]
NEW_TOKENS = 16

_PATIENCE = 3600  # seconds: a first start may compile kernels
_no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Answers:
    prompt_logprobs: list[float]
    tokens: list[int]


@dataclass(frozen=True)
class Served:
    answers: Answers | None  # None if the server exited, or is not as the test expects
    log: str
    replies: list[tuple[int, str]]  # to the requests before the prompts: each status and body


def serve(case, command, log, stopping):
    """`stopping` is an event that ends the wait."""
    port = launch.free_ports()
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(log.open("w", buffering=1))
        processes = []
        for variables, words in _launches(case, command, port):
            print("$", shlex.join(words), file=file)
            settings = os.environ | launch.LOOPBACK | variables
            processes.append(
                subprocess.Popen(words, env=settings, stdout=file, stderr=file, process_group=0)
            )
            stack.callback(_stop, processes[-1])
        answers, replies = None, []
        if _comes_up(processes, port, stopping):
            requests = SLEEP_REQUESTS[case.engine] if case.mode == "sleep" else ()
            replies = [_post(port, path, body) for path, body, _ in requests]
            # A server that was left asleep would keep a prompt waiting for an hour.
            if [status == 200 for status, _ in replies] == [done for *_, done in requests]:
                answers = _ask(case.engine, port)
    return Served(answers, log.read_text(errors="replace"), replies)


def _launches(case, command, port):
    """One process, or with too few GPUs one for each rank."""
    variables, words = launch.split_command(command)
    variables |= {"OMP_NUM_THREADS": "1", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
    words += [*launch.SMALL[case.engine], *case.flags, "--host", "127.0.0.1"]
    if case.mode == "sleep":
        variables["VLLM_SERVER_DEV_MODE"] = "1"  # for its routes
    if case.engine == "sglang":
        words += ["--nccl-port", str(port + 4)]
    if case.ranks <= len(launch.gpus()):
        yield variables, [*words, "--port", str(port)]
        return
    for node in range(case.ranks):
        more, flags = launch.as_node(case.engine, node, case.ranks, port + 5)
        headless = ["--headless"] if node and case.engine == "vllm" else []
        yield variables | more, [*words, *flags, *headless, "--port", str(port + node)]


def _comes_up(processes, port, stopping):
    deadline = time.monotonic() + _PATIENCE
    while all(process.poll() is None for process in processes) and not stopping.wait(0.5):
        assert time.monotonic() < deadline, "the server neither answered nor exited"
        with contextlib.suppress(OSError):
            _request(port, "/v1/models", timeout=2)
            return True
    return False


def _stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _request(port, path, body=None, timeout=_PATIENCE):
    data = json.dumps(body).encode() if body else None
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    with _no_proxy.open(request, timeout=timeout) as response:
        return json.load(response)


def _post(port, path, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers
    )
    try:
        with _no_proxy.open(request, timeout=300) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def _ask(engine, port):
    answers = Answers([], [])
    for prompt in PROMPTS:  # one at a time, so that every server forms the same batches
        logprobs, tokens = {"vllm": _ask_vllm, "sglang": _ask_sglang}[engine](port, prompt)
        assert (len(logprobs), len(tokens)) == (len(prompt) - 1, NEW_TOKENS)
        answers.prompt_logprobs.extend(logprobs)
        answers.tokens.extend(tokens)
    return answers


def _ask_vllm(port, prompt):
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    body |= {"prompt_logprobs": 0, "return_token_ids": True}
    (choice,) = _request(port, "/v1/completions", body)["choices"]
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    return [each[str(token)]["logprob"] for token, each in scored], choice["token_ids"]


def _ask_sglang(port, prompt):
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling}
    body |= {"return_logprob": True, "logprob_start_len": 0}
    found = _request(port, "/generate", body)["meta_info"]
    logprobs = [logprob for logprob, *_ in found["input_token_logprobs"][1:]]
    return logprobs, [token for _, token, *_ in found["output_token_logprobs"]]
