"""Adam-mini's update, and the partition of a tensor into blocks."""
