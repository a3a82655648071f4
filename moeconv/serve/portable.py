"""Loading portable shards: they fill the engine's parameters as a checkpoint would, but faster.

The engine's own layout step then runs on them, untouched.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from moeconv.errors import Refusal
from moeconv.experts import Gemm, Part
from moeconv.formats import PartFormat
from moeconv.serve.binding import LayerBinding
from moeconv.serve.load import fill_layers
from moeconv.serve.parameters import (
    INPUT_SCALES,
    PARTS,
    PREFIXES,
    SHARD_IDS,
    Arrangement,
    find_arrangement,
    loaded_parameters,
    scalar_values,
    unknown_parameter,
)
from moeconv.serve.slots import Slots
from moeconv.serve.transport import Transport
from moeconv.shards.reading import Shards
from moeconv.targets.portable import FINER_TARGETS, global_scale_name
from moeconv.targets.target import stored_name

_STAGED_BYTES = 2**29  # layers are read together until their copies on the side pass this
_AS_PART = {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.float8_e8m0fnu}  # what scale bytes mean

Fill = Callable[[Shards, Mapping[Slots, Mapping[str, torch.Tensor]], Transport], int]


@dataclass(frozen=True)
class _Matrices:
    """One part of one GEMM: a tensor of the shard, and the parameter that takes it."""

    stored: torch.Tensor  # on the meta device
    parameter: torch.Tensor
    arrangement: Arrangement
    gemm: Gemm
    part: Part
    format: PartFormat
    refined: bool  # scales, in finer blocks than the source's

    @property
    def as_bytes(self) -> bool:
        """Whether the two types differ only in name, or in the width of a word."""
        packed = self.part == "codes" or self.parameter.element_size() == 1
        return self.format.values is not None and packed

    @property
    def is_direct(self) -> bool:
        """Whether the file's bytes are the parameter's."""
        plain = self.arrangement == Arrangement("gate first") or (
            len(self.gemm.roles) == 1 and not self.arrangement.transposed
        )
        return (
            plain
            and (self.as_bytes or self.stored.dtype == self.parameter.dtype)
            and self.stored.shape[:2] == self.parameter.shape[:2]
            and self.stored.nbytes == self.parameter.nbytes
        )

    def place(self, read: torch.Tensor) -> None:
        parameter, roles = self.parameter, len(self.gemm.roles)
        if self.as_bytes:
            word = torch.int32 if parameter.element_size() == 4 else torch.uint8
            read, parameter = read.view(word), parameter.view(word)
        elif self.format.values is not None:
            read = read.view(_AS_PART[self.format.dtypes[0]])
        elif parameter.dtype == torch.uint8:
            parameter = parameter.view(_AS_PART["U8"])
        if self.refined:
            read = _on_grid(read, parameter.shape)
        # The engine may pad further. What it copies whole, it allocates with the padding in place.
        if read.numel() != parameter.numel() and self.arrangement.order != "interleaved":
            self._pad(parameter)
        sources = Arrangement("gate first").views(read, roles)
        for source, view in zip(sources, self.arrangement.views(parameter, roles), strict=True):
            _, rows, columns = map(min, source.shape, view.shape)
            view[:, :rows, :columns] = source[:, :rows, :columns]

    def _pad(self, parameter: torch.Tensor) -> None:
        if self.as_bytes:
            parameter.view(torch.uint8).fill_(self.format.pad)
        else:
            parameter.fill_(0 if self.part == "bias" else 1)


def _on_grid(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The same scales for blocks of another size. SGLang refines only the axis that TP splits."""
    for axis in (1, 2):
        blocks = torch.arange(shape[axis], device=scales.device)
        scales = scales.index_select(axis, blocks * scales.shape[axis] // shape[axis])
    return scales


def load_portable(
    layer_bindings: Sequence[LayerBinding], threads: int, fill: Fill = fill_layers
) -> int:
    """Returns the bytes that were read. `fill` does all the reading.

    Sizes and scalars come from each binding's `meta_layer` alone.
    """
    if layer_bindings[0].engine.lays_out_on_load:
        return sum(
            _load_expert_by_expert(layer_binding, threads, fill) for layer_binding in layer_bindings
        )
    arrangements: dict[object, Arrangement] = {}
    batch: dict[Slots, dict[str, _Matrices]] = {}
    total = 0
    for layer_binding in layer_bindings:
        batch[layer_binding.slots] = _pair_up(layer_binding, arrangements)
        each = [matrices for layer in batch.values() for matrices in layer.values()]
        staged = sum(matrices.stored.nbytes for matrices in each if not matrices.is_direct)
        if staged > _STAGED_BYTES or layer_binding is layer_bindings[-1]:
            total += _fill(layer_binding, batch, threads, fill)
            batch.clear()
    return total


def _load_expert_by_expert(layer_binding: LayerBinding, threads: int, fill: Fill) -> int:
    """Through the engine's weight loader. Such a layer is never split by TP."""
    layer, module = layer_binding.meta_layer, layer_binding.engine.module
    if layer.target.format.has_global_scale or layer.spec.padded_hidden != layer.spec.hidden:
        raise _other_format(layer_binding, "lays experts out as it loads them")
    read = {
        n: torch.empty_like(t, device=module.w2_weight.device) for n, t in layer.tensors.items()
    }
    with Transport(module.w2_weight.device, threads) as transport:
        total = fill(layer_binding.output, {layer_binding.slots: read}, transport)
    for gemm, prefix in zip(layer.spec.gemms, PREFIXES, strict=True):
        for suffix, parameter in loaded_parameters(layer_binding.engine, prefix):
            if (stacked := read.get(stored_name(gemm, PARTS.get(suffix, suffix)))) is None:
                raise unknown_parameter(layer_binding.engine, prefix + suffix, layer.spec.format)
            for expert, matrices in zip(layer.experts, stacked, strict=True):
                for role, matrix in zip(gemm.roles, matrices.chunk(len(gemm.roles)), strict=True):
                    module.weight_loader(
                        parameter, matrix, prefix + suffix, SHARD_IDS[role], expert
                    )
    return total


def _fill(
    last: LayerBinding, batch: dict[Slots, dict[str, _Matrices]], threads: int, fill: Fill
) -> int:
    def destination(each: _Matrices) -> torch.Tensor:
        direct, device = each.is_direct, each.parameter.device
        return each.parameter if direct else torch.empty_like(each.stored, device=device)

    layers = {s: {n: destination(each) for n, each in layer.items()} for s, layer in batch.items()}
    # Offloaded layers come first, so the last one is on the GPU if any is.
    with Transport(layers[last.slots]["gemm1_weights"].device, threads) as transport:
        total = fill(last.output, layers, transport)
    for slots, layer in batch.items():
        for name, matrices in layer.items():
            if not matrices.is_direct:
                matrices.place(layers[slots].pop(name))
    return total


def _pair_up(
    layer_binding: LayerBinding, arrangements: dict[object, Arrangement]
) -> dict[str, _Matrices]:
    """By stored name. The scalars are set on the way; the file's checksum covers them later."""
    layer, engine, paired = layer_binding.meta_layer, layer_binding.engine, {}
    formats = layer.rank_tensors.part_formats
    for gemm, prefix in zip(layer.spec.gemms, PREFIXES, strict=True):
        scale = layer.tensors.get(global_scale_name(gemm))
        scalars = scalar_values(
            gemm, None if scale is None else scale[:, None], layer.rank_tensors.input_scales
        )
        for suffix, parameter in loaded_parameters(engine, prefix):
            routed = engine.routed(parameter)
            if (part := PARTS.get(suffix)) in formats:
                refined = (
                    part == "scales"
                    and FINER_TARGETS.get(layer.spec.layout_version) is layer.target
                )
                # These two are arranged like the codes.
                key = layer_binding.kind, gemm, "codes" if part == "bias" or refined else part
                if refined:
                    _require_grid(layer_binding, gemm, parameter)
                if key not in arrangements:
                    _require_shape(layer_binding, gemm, part, parameter)
                    arrangements[key] = find_arrangement(
                        engine, prefix + suffix, gemm, formats[part]
                    )
                name = stored_name(gemm, part)
                paired[name] = _Matrices(
                    layer.tensors[name],
                    routed,
                    arrangements[key],
                    gemm,
                    part,
                    formats[part],
                    refined,
                )
            elif part == "bias":  # SGLang makes some for a model that has none
                parameter.data.zero_()
            elif suffix in scalars:
                rows, values = routed.reshape(len(routed), -1), scalars[suffix]
                if suffix in INPUT_SCALES:
                    values = INPUT_SCALES[suffix](_input_scales(layer_binding, gemm, *rows.shape))
                rows.copy_(values)
            else:
                raise unknown_parameter(engine, prefix + suffix, layer.spec.format)
        for part in formats:
            if stored_name(gemm, part) not in paired:
                raise _other_format(layer_binding, f"has no place for the {part} of {gemm.name}")
    return paired


def _input_scales(layer_binding: LayerBinding, gemm: Gemm, slots: int, roles: int) -> torch.Tensor:
    """[slots, roles or 1]. Some parameters have the slots of every EP rank."""
    engine, tensors = layer_binding.engine, layer_binding.meta_layer.rank_tensors
    every = list(engine.all_experts) or [slot % engine.total_experts for slot in range(slots)]
    experts = engine.experts if slots == len(engine.experts) else every
    scales = torch.from_numpy(tensors.expert_input_scales[gemm][experts])
    return scales if scales.shape[1] == roles else scales.amax(1, keepdim=True)


def _require_shape(
    layer_binding: LayerBinding, gemm: Gemm, part: Part, parameter: torch.Tensor
) -> None:
    """A parameter must be this format, with room for the source's columns, whatever its padding."""

    def matrix(of: torch.Tensor, roles: int) -> torch.Tensor:
        transposed = getattr(of, "is_transposed", False)
        return Arrangement("gate first", transposed).views(of.data, roles)[0][0]

    spec, format = layer_binding.meta_layer.spec, layer_binding.meta_layer.target.format
    intermediate, hidden = (
        len(matrix(codes, len(each.roles)))
        for each, prefix in zip(spec.gemms, PREFIXES, strict=True)
        for suffix, codes in loaded_parameters(layer_binding.engine, prefix)
        if PARTS.get(suffix) == "codes"
    )
    rows, columns = matrix(parameter, len(gemm.roles)).shape
    columns *= parameter.element_size() if part == "codes" else 1
    if (
        (rows, columns) != format.parts[part].shape(*gemm.size(hidden, intermediate))
        or intermediate < len(layer_binding.output.manifest.parallel.columns(0, spec))
        or hidden < spec.hidden
    ):
        raise _other_format(
            layer_binding,
            f"holds the {part} of {gemm.name} as {parameter.dtype} {list(parameter.shape)}",
        )


def _require_grid(layer_binding: LayerBinding, gemm: Gemm, parameter: torch.Tensor) -> None:
    """No block of the engine's may span two of the source's, and no rank may be padded."""
    layer = layer_binding.meta_layer
    stored = layer.tensors[stored_name(gemm, "scales")]
    source_blocks = layer.spec.hidden // layer.target.alignment.hidden
    if (
        layer_binding.engine.rank_intermediate != layer.spec.rank_intermediate
        or parameter.shape[gemm.split_axis] % stored.shape[gemm.split_axis]
        or parameter.shape[-3 - gemm.split_axis] % source_blocks
    ):
        raise Refusal(
            f"{layer_binding.engine.name}: these shards have {layer.spec.rank_intermediate} "
            "columns a rank, in finer blocks than the source's, and the engine's kernel does not.",
            "Make others with `moeconv shard --launch`, and this command.",
            code="engine_mismatch",
        )


def _other_format(layer_binding: LayerBinding, what: str) -> Refusal:
    return Refusal(
        f"{layer_binding.engine.name}: the engine {what}, which does not fit these "
        f"{layer_binding.meta_layer.spec.format} shards.",
        "Leave out any option that changes the quantization or the model's config.",
        code="engine_mismatch",
    )
