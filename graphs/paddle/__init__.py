"""Paddle cases. Each is a function of the `paddle` module, so listing them needs no Paddle."""
