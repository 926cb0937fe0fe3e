"""The search over rewrites whose worth depends on the shapes and the GPU."""
