"""What plugs into Transformers."""
