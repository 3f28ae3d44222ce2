"""PyTorch's Flight Recorder dumps, read without PyTorch: files, then traces, then a snapshot for the rules."""
