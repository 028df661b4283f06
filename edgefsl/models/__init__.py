"""Manifests, model directories, pretrained models and adapters."""
