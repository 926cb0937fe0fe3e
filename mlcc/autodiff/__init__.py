"""Reverse-mode differentiation of the IR. Its result is more of the same IR, for the usual passes to simplify."""

from mlcc.autodiff.reverse import gradients

__all__ = ["gradients"]
