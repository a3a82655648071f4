"""The verbs: plan, shard, pad, merge, inspect and demo."""
