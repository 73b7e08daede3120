"""What is kept of a prompt beyond its slot: a recurrent state's checkpoints, and entries on disk."""
