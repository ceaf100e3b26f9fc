"""Stop astroid, which parses the source for sphinx-autoapi, from following third-party imports.

Where torch and transformers are installed, following them takes minutes and does not change the page.
"""

import sys

from astroid import MANAGER


class ThirdPartyModules:
    def __contains__(self, module_name):
        return module_name.partition(".")[0] not in {"hallucination_lens", *sys.stdlib_module_names}


def setup(app):
    MANAGER.module_denylist = MANAGER.brain["module_denylist"] = ThirdPartyModules()
    return {"parallel_read_safe": True}
