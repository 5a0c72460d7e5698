"""What plugs into TRL and Transformers."""
