"""The vLLM plugin that adds `--ep-backend ll_ep`. See docs/vllm.md."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in every process. Until ll_ep is selected, it only adds the flag."""
    from .patches import offer_backend

    offer_backend()
