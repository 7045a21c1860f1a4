"""The graph of a checkpoint, with no training job."""
