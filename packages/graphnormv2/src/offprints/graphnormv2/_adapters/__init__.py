"""What plugs into PyTorch Geometric: the transform, model hooks and the training of networks."""
