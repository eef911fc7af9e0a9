"""Copies a Paddle model's weights into its PyTorch port."""
