"""Layers that share a block's shared memory: chains, and the depthwise convolution that is a chain of one."""
