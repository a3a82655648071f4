"""Faults planted in an output's files. The checksums are made to fit afterwards."""

import json

import numpy as np
import xxhash

from moeconv.shards.reading import Shards, StoredLayer
from moeconv.targets.target import stored_name
from tests.outputs import edit_manifest


class Victim(StoredLayer):
    """A stored layer that remembers where it is."""

    def __init__(self, output, rank, prefix):
        super().__init__(output, rank, prefix)
        self.output, self.rank, self.prefix = output, rank, prefix


def plant(fault, out, prefix, ranks=None):
    """`fault(layer, arrays)` changes one rank's stored arrays, by name."""
    output, manifest = Shards.open(out), json.loads((out / "moeconv.json").read_text())
    for rank in ranks or output.manifest.present_ranks:
        layer = Victim(output, rank, prefix)
        arrays = layer.read(layer.experts)
        fault(layer, arrays)
        for name, entry in layer.entries.items():
            data = np.ascontiguousarray(arrays[name]).tobytes()
            assert len(data) == entry.nbytes
            with open(out / entry.file, "r+b") as file:
                file.seek(entry.offset)
                file.write(data)
        for name in {entry.file for entry in layer.entries.values()}:
            manifest["files"][name].pop("blocks", None)
            manifest["files"][name]["xxh3_128"] = xxhash.xxh3_128_hexdigest(
                (out / name).read_bytes()
            )
    edit_manifest(out, lambda written: written.update(manifest))


def _rearrange(layer, arrays, change, parts=None):
    """Apply `change` to the first GEMM's [experts, roles, rows, columns], under the layout."""
    tensors, gemm = layer.tensors, layer.tensors.spec.gemms[0]
    for part in parts or tensors.part_formats:
        name = stored_name(gemm, part)
        changed = np.ascontiguousarray(change(tensors.undo(gemm, part, arrays[name])))
        arrays[name] = tensors.target.stored(part).layout.apply(changed, changed.shape[1:])


def gate_and_up_swapped(layer, arrays):
    _rearrange(layer, arrays, lambda matrices: matrices[:, ::-1])


def padded_after_fusing(layer, arrays):
    """All the padding lies after the two halves, instead of after each."""
    spec = layer.tensors.spec
    columns = len(layer.output.manifest.parallel.columns(layer.rank, spec))

    def fuse_then_pad(matrices):
        experts, _, rows, width = matrices.shape
        halves = np.split(matrices, [rows * columns // spec.rank_intermediate], axis=2)
        fused = [half.reshape(experts, -1, width) for half in halves]
        return np.concatenate(fused, axis=1).reshape(matrices.shape)

    _rearrange(layer, arrays, fuse_then_pad)


def scales_transposed(layer, arrays):
    _rearrange(layer, arrays, lambda s: s.swapaxes(-1, -2).reshape(s.shape), ["scales"])


def scales_not_tiled(layer, arrays):
    arrays["gemm2_weights_scale"] = layer.undo(layer.experts)[1].parts["scales"]


def scales_tiled(layer, arrays):
    """In 128 x 4 tiles, for a kernel that reads rows."""
    scales = arrays["gemm2_weights_scale"]
    tiles = scales.reshape(len(scales), scales.shape[1] // 128, 4, 32, -1, 4)
    arrays["gemm2_weights_scale"] = tiles.swapaxes(2, 4)


def down_bias_on_every_rank(layer, arrays):
    arrays["gemm2_bias"] = layer.output.layer(0, layer.prefix).read(layer.experts)["gemm2_bias"]


def no_clamp(layer, arrays):
    arrays["gemm1_clamp_limit"] *= 1000


def last_expert_has_anothers_scales(layer, arrays):
    for name in arrays.keys() & {"gemm1_weights_scale", "gemm2_weights_scale"}:
        arrays[name][-1] = arrays[name][0]


def last_expert_has_a_moved_row(layer, arrays):
    arrays["gemm1_weights"][-1, [0, 1]] = arrays["gemm1_weights"][-1, [1, 0]]


def last_expert_has_a_scalar_off_by_a_hundredth(layer, arrays):
    arrays["output2_scale_scalar"][-1] *= 1.01
