"""Class directories, benchmark splits and episode sampling. This package does not import torch."""
