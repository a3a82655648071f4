"""The transforms that a conversion may apply, and the warnings for those that need no flag."""

from moeconv.runtime.spans import select, to_spans
from moeconv.shards.changes import Change
from moeconv.shards.manifest import Manifest
from moeconv.transforms.transform import ValueTransform
from moeconv.transforms.zero_matrix import ZERO_MATRIX


def repair_warnings(manifest: Manifest, changes: list[Change]) -> list[str]:
    """One warning for each layer and transform that changed values without --allow-lossy."""
    reasons = {step.name: step.reason for step in (ZERO_MATRIX, *possible_transforms(manifest))}
    touched: dict[tuple[str, str], set[int]] = {}
    for change in changes:
        if not change.lossy:
            for spans in change.experts.values():
                experts = select(spans, manifest.layers[change.layer].experts, "expert")
                touched.setdefault((change.layer, change.step), set()).update(experts)
    return [
        f"{layer}, expert {to_spans(experts)}: {reasons.get(step, step)}."
        for (layer, step), experts in touched.items()
    ]


def possible_transforms(manifest: Manifest) -> set[ValueTransform]:
    return {
        s for p, spec in manifest.layers.items() for s in manifest.target(p).transforms_for(spec)
    }
