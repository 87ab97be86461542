"""The commands. Each module has `main(argv) -> int`."""
