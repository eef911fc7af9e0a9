"""What the rules for cutting a `transformers` configuration get wrong, by architecture."""

from typing import Any

SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
"""Arguments of the configuration, and fields to set once it is cut."""
