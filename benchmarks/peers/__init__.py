"""ll_ep beside TensorRT-LLM's one-sided kernels, the fastest other all-to-all that runs on one Hopper GPU."""
