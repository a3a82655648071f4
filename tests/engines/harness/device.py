"""What stands in for a GPU in both engines: its memory, its peers, and FlashInfer's CUDA ops."""

import contextlib
import importlib.abc
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

card = SimpleNamespace(major=10, minor=0, name="stand-in", multi_processor_count=148)
card.total_memory = 180 << 30


class HostMemory(torch.overrides.TorchFunctionMode):
    """Puts on the CPU whatever is asked for on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = (args[0], *map(self.host, args[1:]))
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.host(kwargs["device"])}
        return function(*args, **kwargs)

    @staticmethod
    def host(device):
        names_gpu = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        return "cpu" if names_gpu or type(device) is int else device


class Group:
    """A process group of which only this rank runs. The engine decides who is in it."""

    device = torch.device("cpu")
    ca_comm = pynccl_comm = None
    device_communicator = mock.Mock()

    def __init__(self, group_ranks, local_rank, *_, group_name="", **__):
        self.rank, self.local_rank = torch.distributed.get_rank(), local_rank
        (self.ranks,) = [ranks for ranks in group_ranks if self.rank in ranks]
        self.world_size, self.rank_in_group = len(self.ranks), self.ranks.index(self.rank)
        self.is_first_rank = self.rank == self.ranks[0]
        self.is_last_rank = self.rank == self.ranks[-1]
        self.device_group = self.cpu_group = torch.distributed.new_group(self.ranks)
        self.unique_name = group_name

    def dispatch_router_logits(self, *tensors, extra_tensors=None, **_):
        """No other rank has any tokens to add."""
        return tensors if extra_tensors is None else (*tensors, extra_tensors)

    dispatch = dispatch_router_logits

    def allocate_combine_input(self, *_, **__):
        return None

    def destroy(self, *_, **__):
        pass

    barrier = destroy


@contextlib.contextmanager
def playing(rank, ranks):
    """This process is one rank of a world whose collectives do nothing, and open no socket."""
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        # A broadcast's receiver would allocate and unpickle by a length that never arrives.
        with HostMemory(), mock.patch("torch.distributed.broadcast_object_list"):
            yield
    finally:
        torch.distributed.destroy_process_group()


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets compiled packages be imported. What comes out of them is a mock, not a tensor."""

    def __init__(self, *packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module):
        contents = mock.MagicMock(name=module.__name__)
        module.__getattr__ = lambda name: getattr(contents, name)


def interleave_scales(scales):
    """FlashInfer's block_scale_interleave: tiles of 128 rows by 4 columns."""
    rows, columns = scales.shape[-2:]
    padded = scales.new_zeros(*scales.shape[:-2], rows + -rows % 128, columns + -columns % 4)
    padded[..., :rows, :columns] = scales
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3).flatten()


def arrange_deepgemm_scales(sf, mn, k, recipe, num_groups=None, **options):
    """DeepGEMM's transform_sf_into_required_layout, by the copy of it that FlashInfer has."""
    from tests.upstream.arrange import packed_ue8m0

    if card.major < 10:
        return sf
    return packed_ue8m0(sf, mn) if sf.ndim == 3 else packed_ue8m0(sf[None], mn)[0]


def interleave_for_sm90(codes, kind):
    from tests.upstream.arrange import sm90_interleaved

    return sm90_interleaved(codes)


def quantize_fp8(values, scale):
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def quantize_mxfp8(values, is_sf_swizzled_layout=True, alignment=32, **_):
    """Only the shapes are right: the tests work from unquantized tokens."""
    codes = torch.nn.functional.pad(values, (0, -values.shape[1] % alignment))
    scales = codes[:, ::32].to(torch.uint8)
    return codes.to(torch.float8_e4m3fn), interleave_scales(
        scales
    ) if is_sf_swizzled_layout else scales


def register_for_cpu(engine):
    """An engine wraps its Python calls to FlashInfer in ops that take only CUDA tensors."""
    register = torch.library.Library.impl

    def impl(library, name, function, dispatch_key="", **options):
        for_cuda = library.ns == engine and dispatch_key == "CUDA"
        register(library, name, function, "CPU" if for_cuda else dispatch_key, **options)

    torch.library.Library.impl = impl


@contextlib.contextmanager
def on(arch):
    major, minor = divmod(int(arch.removeprefix("sm")), 10)
    with mock.patch.multiple(card, major=major, minor=minor):
        yield


def install(*absent_packages):
    import flashinfer.fp4_quantization
    import transformers.processing_utils  # noqa: F401  (must see that torchvision is missing)

    compiled = "cuda", "cutlass", "deep_gemm", "quack", "tilelang", "torchvision"
    newer_python = "flashinfer.comm.fd_exchange"  # in FlashInfer 0.6.16, it needs 3.12
    sys.meta_path.insert(0, Absent(*compiled, newer_python, *absent_packages))
    if not Path(flashinfer.__path__[0]).with_name("b12x").exists():
        sys.modules["b12x"] = None  # it is part of another FlashInfer, under this release's
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.get_device_capability = lambda device=None: (card.major, card.minor)
    torch.cuda.get_device_name = lambda device=None: card.name
    # Dynamo objects to one function under two names.
    torch.cuda.current_device, torch.accelerator.current_device_index = lambda: 0, lambda: 0
    for module in torch.cuda, torch.accelerator:
        module.max_memory_allocated = lambda *_: 0
    torch.accelerator.empty_cache = lambda: None
    # The engines describe their CUDA ops to torch.compile, which fails for ops that are not there.
    torch.library.register_fake = lambda *_, **__: lambda function: function
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm = interleave_for_sm90
    flashinfer.fused_moe.trtllm_fused_moe_workspace_size = lambda **_: 1
    deep_gemm = importlib.import_module("deep_gemm.utils.layout")
    deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor = lambda sf: arrange_deepgemm_scales(
        sf, sf.shape[-2], None, None
    )
    sys.modules["deep_gemm.utils"].get_tma_aligned_size = lambda size, _: size
    sys.modules["deep_gemm"].get_mk_alignment_for_contiguous_layout = lambda: 128
    sys.modules["deep_gemm"].transform_sf_into_required_layout = arrange_deepgemm_scales
    for module in flashinfer, flashinfer.fp4_quantization, flashinfer.quantization.fp4_quantization:
        module.block_scale_interleave = module.nvfp4_block_scale_interleave = interleave_scales
