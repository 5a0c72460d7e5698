"""What runs a user's PyG model and base explainer on hybrid subgraphs."""
