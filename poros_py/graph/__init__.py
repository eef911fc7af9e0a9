"""The ATen graph that every stage shares: value types, origins and signatures."""
