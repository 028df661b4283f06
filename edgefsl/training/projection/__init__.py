"""Meta-training of the projection and matcher settings of a pretrained model. The backbone is frozen."""
