"""How the Hub reads a label in a file's name, after `parseGGUFQuantLabel` in huggingface.js."""

import re

from gguf import LlamaFileType

# In the order of their numbers, which decides between Q2_K and Q2_K_S.
_FILE_TYPES = [kind.name.partition("_")[2] for kind in sorted(LlamaFileType) if "_" in kind.name]
_LABEL = re.compile(rf"(?:UD-)?(?:{'|'.join(_FILE_TYPES)})(?:_[A-Z]+)?")


def label_on_the_hub(name):
    return next(reversed(_LABEL.findall(name.upper())), None)
