"""The layer, its basis and the results, on plain tensors. Nothing here imports PyG."""
