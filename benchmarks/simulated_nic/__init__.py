"""A network for ranks that are streams of one GPU. It stands behind NVSHMEM's device calls."""
