"""The mathematics that a family may name. One that names none takes `Transformer`'s, by its traits."""

from engine.architectures.apertus import Apertus
from engine.architectures.deepseek import DeepSeek2
from engine.architectures.gemma import Gemma
from engine.architectures.gemma4 import Gemma4
from engine.architectures.gpt2 import Gpt2
from engine.architectures.gpt_oss import GptOss
from engine.architectures.granite import Granite
from engine.architectures.phi3 import Phi3
from engine.architectures.transformer import Transformer

MATHEMATICS: dict[str, type[Transformer]] = {
    kind.__name__: kind for kind in (Transformer, Apertus, DeepSeek2, Gemma, Gemma4, Gpt2, GptOss, Granite, Phi3)
}
