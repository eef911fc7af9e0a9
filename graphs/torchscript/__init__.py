"""Cases of one op each, written as TorchScript IR text and judged by TorchScript itself."""
