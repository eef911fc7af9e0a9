"""A typed layer over TensorRT: tensors, sizes, constants, building, and the registry."""
