"""The logger that every message goes to."""

import logging

logger = logging.getLogger("fairseq_graphlog")
