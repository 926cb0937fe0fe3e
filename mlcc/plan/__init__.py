"""From fused groups to a plan: kernels in launch order, and the memory that they use."""
