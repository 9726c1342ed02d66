"""Adds `--ep-backend ll_ep` to SGLang, which finds `register` by its entry point. See docs/sglang.md."""

from .patches import register

__all__ = ["register"]
