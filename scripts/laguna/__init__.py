"""What the scripts that make Laguna checkpoints share."""
