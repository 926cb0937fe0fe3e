"""Tiled GEMMs, and convolutions as implicit GEMMs: on wgmma, on mma.sync, and in strict float32."""
