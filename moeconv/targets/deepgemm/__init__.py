"""DeepGEMM's grouped GEMMs. One file a format."""
