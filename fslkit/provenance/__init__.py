"""Model files that carry their own record, and weight quantisation. See docs/provenance.md.

The names in __init__.pyi load on first use, so reading a record does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
