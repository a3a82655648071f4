"""A real server on loopback, for the tests and the benchmarks."""

import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.server import launch

_random = random.Random(0)
# The longest reaches the kernels that an engine keeps for large batches.
PROMPTS = [[_random.randrange(3, 256) for _ in range(length)] for length in (6, 40, 200)]
NEW_TOKENS = 16
STOPPING = threading.Event()  # once it is set, every server is killed

_PATIENCE = 3600  # seconds: a first start may compile kernels
_PLUGIN = Path(__file__).with_name("plugin")
_no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Failed(Exception):
    """A server exited or refused a request."""


@dataclass(frozen=True)
class Answers:
    prompt_logprobs: list[float]
    tokens: list[int]

    def difference(self, other):
        """The largest gap between prompt logprobs, and the number of greedy tokens that differ."""
        logprobs = zip(self.prompt_logprobs, other.prompt_logprobs, strict=True)
        tokens = zip(self.tokens, other.tokens, strict=True)
        return max(abs(a - b) for a, b in logprobs), sum(a != b for a, b in tokens)


class Processes:
    """Commands that share a log, which they add to. They are killed at the end of a `with`."""

    def __init__(self, launches, log):
        self._log, self._processes, self._ended = log, [], threading.Event()
        with log.open("a", buffering=1) as file:
            self._skipped = file.tell()
            for variables, words in launches:
                print("$", *map("=".join, variables.items()), shlex.join(words), file=file)
                settings = os.environ | launch.LOOPBACK | variables
                self._processes.append(
                    subprocess.Popen(words, env=settings, stdout=file, stderr=file, process_group=0)
                )
        self._killer = threading.Thread(target=self._kill_when_told)
        self._killer.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._killer.join()

    @property
    def log(self):
        return self._log.read_bytes()[self._skipped :].decode(errors="replace")

    def wait_for(self, ready):
        deadline = time.monotonic() + _PATIENCE
        while not ready():
            if any(process.poll() is not None for process in self._processes):
                raise Failed(f"It exited: see {self._log}")
            if time.monotonic() > deadline:
                raise Failed(f"It neither came up nor exited: see {self._log}")
            time.sleep(0.1)

    def _kill_when_told(self):
        while not (self._ended.wait(0.5) or STOPPING.is_set()):
            pass
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Server(Processes):
    """`patches` are functions of plugin/server_patches.py."""

    def __init__(self, command, log, ranks=1, patches=()):
        variables, words = launch.split_command(command)
        self.engine, self._port = words[0], launch.free_ports()
        if patches:
            path = filter(None, (str(_PLUGIN), os.environ.get("PYTHONPATH")))
            variables |= {"PYTHONPATH": os.pathsep.join(path), "SERVER_PATCHES": " ".join(patches)}
        super().__init__(self._launches(variables, words, ranks), log)

    def wait(self):
        self.wait_for(self._is_up)

    def post(self, path, body):
        url, headers = f"http://127.0.0.1:{self._port}{path}", {"Content-Type": "application/json"}
        headers["Authorization"] = f"Bearer {launch.KEY}"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        try:
            with _no_proxy.open(request, timeout=_PATIENCE) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as refusal:
            raise Failed(f"{path} gave {refusal.code}: {refusal.read().decode()}") from None
        except OSError as error:
            raise Failed(f"{path} gave {error}: see {self._log}") from None

    def generate(self, prompt, tokens, **more):
        """Greedily. `prompt` may be a list of them."""
        greedy = {"temperature": 0, "ignore_eos": True}
        if self.engine == "vllm":
            body = {"prompt": prompt, "max_tokens": tokens} | greedy
            return self.post("/v1/completions", body | more)
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": tokens} | greedy}
        return self.post("/generate", body | more)

    def answers(self):
        answers = Answers([], [])
        for prompt in PROMPTS:  # one at a time, so that every server forms the same batches
            logprobs, tokens = {"vllm": _ask_vllm, "sglang": _ask_sglang}[self.engine](self, prompt)
            assert (len(logprobs), len(tokens)) == (len(prompt) - 1, NEW_TOKENS)
            answers.prompt_logprobs.extend(logprobs)
            answers.tokens.extend(tokens)
        return answers

    def _launches(self, variables, words, ranks):
        """One process, or with too few GPUs one for each rank."""
        words, port = [*words, "--host", "127.0.0.1"], self._port
        if self.engine == "sglang":
            words += ["--nccl-port", str(port + 4)]
        if ranks <= len(launch.gpus()):
            yield variables, [*words, "--port", str(port)]
            return
        for node in range(ranks):
            more, flags = launch.as_node(self.engine, node, ranks, port + 5)
            headless = ["--headless"] if node and self.engine == "vllm" else []
            yield variables | more, [*words, *flags, *headless, "--port", str(port + node)]

    def _is_up(self):
        try:
            _no_proxy.open(f"http://127.0.0.1:{self._port}/v1/models", timeout=2).close()
        except OSError:
            return False
        return True


def _ask_vllm(server, prompt):
    found = server.generate(prompt, NEW_TOKENS, prompt_logprobs=0, return_token_ids=True)
    (choice,) = found["choices"]
    scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
    return [each[str(token)]["logprob"] for token, each in scored], choice["token_ids"]


def _ask_sglang(server, prompt):
    found = server.generate(prompt, NEW_TOKENS, return_logprob=True, logprob_start_len=0)
    logprobs = [logprob for logprob, *_ in found["meta_info"]["input_token_logprobs"][1:]]
    return logprobs, [token for _, token, *_ in found["meta_info"]["output_token_logprobs"]]
