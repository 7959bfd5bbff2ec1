"""Weights for tests, in any format: generated, taken from real tensors, and misread."""
