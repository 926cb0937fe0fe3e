"""GEMVs: GEMMs of a few rows, which take as long as reading their weights."""
