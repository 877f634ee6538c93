"""Advantages, losses and token distributions: pure functions of numbers."""
