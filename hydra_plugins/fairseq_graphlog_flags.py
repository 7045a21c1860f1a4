"""Makes `common.log_graph` known to fairseq-hydra-train.

Hydra composes its config before fairseq imports any user dir, but after it has imported
every module in this namespace. That happens in all Hydra apps, so this must stay cheap.
"""

import logging
import sys

if "fairseq_cli.train" in sys.modules:
    try:
        from fairseq_graphlog._training.fairseq.autoinstall import install

        install()
    except Exception as error:  # noqa: BLE001 - runs that never asked for a graph come here too
        logging.getLogger("fairseq_graphlog").warning("the plugin could not be loaded: %r", error)
