"""`fairseq-graphlog draw`: the graph of a checkpoint, with no training job."""
