"""Export of networks to model directories, and of galleries to frozen recognizers."""
