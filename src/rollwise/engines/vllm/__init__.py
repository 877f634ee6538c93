"""Rollouts from stock vLLM servers, with verified weight syncs."""
