"""The PyTorch adapter of rankwatch. Importing this package does not import torch."""
