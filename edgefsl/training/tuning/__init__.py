"""Fine-tuning of a pretrained model's whole network, by classification, open-set episodes and distillation."""
