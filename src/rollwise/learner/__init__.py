"""Gradients, the optimizer and checkpoints."""
