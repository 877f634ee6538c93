"""Text to numbers, in workers that can be killed."""
