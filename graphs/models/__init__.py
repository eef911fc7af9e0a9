"""The model sweep: other people's architectures, cut small, compiled and compared with eager."""
