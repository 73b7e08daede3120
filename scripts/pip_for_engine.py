"""pip, without unpacking llama.cpp's apps and examples. Their paths are too long for Windows."""

import re
import runpy
import tarfile

UNUSED = re.compile(r"/vendor/llama\.cpp/(ui|examples|docs|tools/server|tools/ui)/")

everything = tarfile.TarFile.getmembers
tarfile.TarFile.getmembers = lambda self: [each for each in everything(self) if not UNUSED.search(each.name)]
runpy.run_module("pip", run_name="__main__", alter_sys=True)
