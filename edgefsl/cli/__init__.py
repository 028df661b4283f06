"""The command line. Each command parses its options, calls the library and prints the result.

Commands import the library inside their functions, so that `--help` loads neither OpenCV nor torch.
"""
