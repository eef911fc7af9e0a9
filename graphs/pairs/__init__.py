"""Calls that look alike in Paddle and in PyTorch and are not, and the page that shows them."""
