"""moeconv's own calls, through FlashInfer's Python into its launcher, with no GPU beneath."""

import ctypes
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import tvm_ffi
from flashinfer.fused_moe import core

from moeconv.kernels.precision import Quantized
from moeconv.kernels.routing import Logits, TopK
from tests.launcher import build

UNTUNED = -1
# Compute capability, and the number of SMs: a B200 and a B300.
DEVICES = {"sm100": (10, 0, 148), "sm103": (10, 3, 160)}


class Refused(Exception):
    """By FlashInfer, in its words."""


@dataclass
class Tuner:
    """In place of FlashInfer's autotuner, which would time each tactic that it is offered."""

    tactic: object = UNTUNED
    is_tuning_mode = False

    def choose_one(self, name, runners, config, inputs, **arguments):
        (runner,) = runners
        self.offers = functools.partial(runner.get_valid_tactics, inputs, None)
        return runner, self.tactic


class Launcher:
    """Only one can be made in a process: FlashInfer remembers its module and its device."""

    def __init__(self, arch, patch):
        path = str(build.library())
        self._tuner, self._launched, self.calls = Tuner(), [], 0
        library, module = ctypes.CDLL(path), tvm_ffi.load_module(path)
        for name, value in zip(("major", "minor", "processors"), DEVICES[arch], strict=True):
            ctypes.c_int.in_dll(library, f"device_{name}").value = value
        callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
        self._note = callback(lambda kernel: self._launched.append(kernel.decode()))
        self._load_no_kernel = callback(lambda path: None)
        address = ctypes.cast(self._note, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "on_launch").value = address
        library.FlashInferSetCubinCallback(self._load_no_kernel)

        built = SimpleNamespace(build_and_load=lambda: module, get_library_paths=lambda: ())
        patch.setattr(core, "gen_trtllm_gen_fused_moe_sm100_module", lambda **options: built)
        patch.setattr(core.AutoTuner, "get", lambda: self._tuner)
        patch.setattr(core, "get_compute_capability", lambda device: DEVICES[arch][:2])
        patch.setattr(core, "device_support_pdl", lambda device: True)
        patch.setattr(torch.cuda, "current_device", lambda: 0)

    def launch(self, call, layer, tokens, tactic=UNTUNED, from_logits=False):
        """The names of the two GEMM kernels that it launches. A tactic is a tile and a config."""
        spec = layer.spec
        if from_logits:
            routing = Logits(torch.empty(tokens, spec.experts), None)
        else:
            shape = tokens, spec.routing.top_k
            routing = TopK(torch.empty(shape, dtype=torch.int32), torch.empty(shape))
        inputs = _unwritten_tokens(call.precision, tokens, spec.padded_hidden)
        return self.watch(call.launch, layer, inputs, routing, tactic=tactic)

    def watch(self, function, *arguments, tactic=UNTUNED):
        """Fails unless the function launches two GEMMs."""
        self._tuner.tactic = tactic
        self._launched.clear()
        try:
            function(*arguments)
        except (RuntimeError, ValueError) as error:
            raise Refused(error) from None
        gemm1, gemm2 = self._launched
        self.calls += 1
        return gemm1, gemm2

    def offered(self):
        """The tactics that the autotuner would have tried in the last launch."""
        return {tuple(tactic) for tactic in self._tuner.offers()}


@functools.lru_cache(maxsize=32)
def _unwritten_tokens(precision, tokens, hidden):
    one = precision.quantize(torch.ones(1, hidden), torch.ones(()))
    return Quantized(*(t if t is None else t.new_empty(tokens, t.shape[1]) for t in one))
