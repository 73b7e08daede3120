"""The only package that imports llama_cpp. The layers above see `protocol`, and the names in __init__.pyi.

Each of those is imported when it is first used, so that settings and help do not wait for llama.cpp.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
