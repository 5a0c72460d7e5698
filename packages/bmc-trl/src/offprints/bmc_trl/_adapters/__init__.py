"""What plugs into TRL, Transformers, Datasets and an editor's server."""
