"""Meta-training and evaluation, in torch. Requires the `train` extra."""
