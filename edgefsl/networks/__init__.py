"""The torch networks: backbones, pooling and heads. Requires the `train` extra."""
