"""The pipeline: planning, prescan, slicing and write, in that order; and what they use."""
