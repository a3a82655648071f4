"""What the tests and benchmarks change inside a server's processes.

With this folder on its path, an engine loads it as a plugin. SERVER_PATCHES names the functions.
"""

import collections
import functools
import os
import statistics

import torch


@functools.cache
def apply():
    for name in os.environ["SERVER_PATCHES"].split():
        globals()[name]()


def own_gpu():
    """The free memory that this process would see if it had the GPU to itself."""
    import pynvml

    pynvml.nvmlInit()
    shared = torch.cuda.mem_get_info

    def alone(device=None):
        _, total = shared(device)
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        users = [user for gpu in gpus for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
        return total - max(user.usedGpuMemory for user in users if user.pid == os.getpid()), total

    torch.cuda.mem_get_info = torch.accelerator.get_memory_info = alone


def swap_gate_and_up():
    def spoil(layer):
        for parameter in layer.w13_weight, layer.w13_weight_scale_inv:
            rows = parameter.data.view(torch.uint8)
            rows.copy_(rows.roll(rows.shape[1] // 2, 1))

    _before_the_layout_step(spoil)


def misplace_scales():
    def spoil(layer):
        for parameter in layer.w13_weight_scale_inv, layer.w2_weight_scale_inv:
            parameter.data.copy_(parameter.data.roll(1, 2))

    _before_the_layout_step(spoil)


def _before_the_layout_step(spoil):
    """Makes `spoil` part of the step of whichever class the first expert layer is given."""

    def on_parameter(module, name, _):
        if name != "w13_weight" or patched:
            return
        patched.append(method := type(module.quant_method))
        step = method.process_weights_after_loading

        def faulty_step(self, layer):
            spoil(layer)
            step(self, layer)

        method.process_weights_after_loading = faulty_step

    patched = []
    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)


def log_sglang_memory():
    """SGLang does not log the size that its profile allows if --max-total-tokens is smaller."""
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    limit = KVCacheConfigurator._apply_token_constraints

    def logged(self, tokens):
        print(f"{torch.cuda.memory_allocated()} bytes held, room for {tokens} tokens", flush=True)
        return limit(self, tokens)

    KVCacheConfigurator._apply_token_constraints = logged


def log_graph_times():
    """The GPU's time in each run of a CUDA graph. It is logged later, so that nothing waits."""
    replay, running = torch.cuda.CUDAGraph.replay, collections.deque()

    def logged(graph):
        running.append((id(graph), *_timed(lambda: replay(graph))))
        while running and running[0][2].query():
            name, start, end = running.popleft()
            print(f"graph {name} took {start.elapsed_time(end):.5f} ms", flush=True)

    torch.cuda.CUDAGraph.replay = logged


def _timed(launch):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000)  # cycles, in which the launch is queued
    start.record()
    launch()
    end.record()
    return start, end


class VllmMeasures:
    """For --worker-extension-cls. /collective_rpc calls these, with text for arguments."""

    def weight_bytes(self):
        return [self.model_runner.model_memory_usage]

    @torch.inference_mode()
    def experts_milliseconds(self, batch):
        """Rank 0's expert layers for one decode step, as a CUDA graph. The other ranks idle."""
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context
        from vllm.model_executor.layers.fused_moe import RoutedExperts

        if self.rank:
            return None
        layers = [m for m in self.get_model().modules() if isinstance(m, RoutedExperts)]
        one, random = layers[0], torch.Generator(self.device).manual_seed(0)
        draw = functools.partial(torch.randn, generator=random, device=self.device)
        tokens = draw(int(batch), one.moe_config.hidden_dim).bfloat16()
        scores = draw(len(layers), int(batch), one.global_num_experts).softmax(-1)
        weights, experts = scores.topk(one.top_k)
        routes = list(zip(layers, weights, experts.int(), strict=True))

        def step():
            for layer, *route in routes:
                layer.forward_modular(tokens, *route)

        graph = torch.cuda.CUDAGraph()
        with set_current_vllm_config(self.vllm_config), set_forward_context(None, self.vllm_config):
            step()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                step()
        runs = [_timed(graph.replay) for _ in range(60)]
        torch.cuda.synchronize()
        return [statistics.median(start.elapsed_time(end) for start, end in runs)]
