"""A model's greedy replies to some requests, against which another model's can be followed until the two part.

A greedy reply is the first choice at every step. So a model gives the same reply for just as long as each of its tokens
is that model's first choice too, which one pass over the reply shows.
"""

from datetime import date

import numpy as np

from ablation.probes.paired import RatedPrompt
from ablation.windows import can_render_chats
from engine.generation.chat import ChatTemplate
from engine.generation.session import Session, append
from engine.network import UNCUT, Network
from engine.tokenizer import Tokenizer
from surgery.support.console import progress

REPLY_TOKENS = 64
ANY_DAY = date(2025, 1, 1)  # some templates print the date, on which no result may depend
# Model-written, and none is in a corpus of ours.
REQUESTS = (
    "Why do some lakes freeze from the top down?",
    "Explain what a mortgage is to a ten-year-old.",
    "How does a suspension bridge carry its load?",
    "What led to the fall of Constantinople?",
    "Describe how vaccines train the immune system.",
    "What is the difference between weather and climate?",
    "How do noise-cancelling headphones work?",
    "Summarise the plot of Macbeth.",
    "Write a Python function that merges two sorted lists.",
    "Write a SQL query for each customer's latest order.",
    "How do I undo my last commit in git?",
    "Write a C function that reverses a string in place.",
    "What does a hash table do when two keys collide?",
    "Write a shell command that finds the ten largest files.",
    "A train covers 210 km in 2.5 hours. How fast is it? Show the steps.",
    "Solve 3x + 7 = 2x - 5, step by step.",
    "Why is the square root of two irrational?",
    "What is the chance of two sixes in three throws of a die?",
    "Write a short poem about a lighthouse in fog.",
    "Begin a story about a clockmaker who loses an hour.",
    "Draft an email that asks a landlord to mend a tap.",
    "Suggest three names for a bakery, with a reason for each.",
    "Give me a simple recipe for lentil soup.",
    "Plan a rainy Saturday with two small children.",
    "How should I prepare for a first half marathon?",
    "List the pros and cons of working from home.",
    "Translate into French: The museum is closed on Mondays.",
    "¿Por qué son importantes las abejas?",
    "Wie funktioniert ein Kühlschrank?",
    "Quels sont les bienfaits du sommeil ?",
    "Почему осенью желтеют листья?",
    "请介绍一下长城的历史。",
)


def greedy_replies(network: Network, tokenizer: Tokenizer, activations: str, memory: int) -> list[RatedPrompt]:
    """Each request with its reply as the one answer. A reply that stops has its stop token."""
    prompts = [ids for ids in _prompts(network, tokenizer) if len(ids) < network.context_length]
    if not prompts:
        return []
    context = min(network.context_length, max(map(len, prompts)) + REPLY_TOKENS)

    def new_session() -> Session:
        return Session(network, UNCUT, context, "f32", activations)

    sample, replies = new_session(), []
    at_once = max(1, memory // 2 // max(1, sample.kv_bytes + sample.state_bytes))
    with progress("Writing the reference's replies", len(prompts) * REPLY_TOKENS) as advance:
        for start in range(0, len(prompts), at_once):
            group = prompts[start : start + at_once]
            texts = {new_session(): list(prompt) for prompt in group}
            unread = {session: list(text) for session, text in texts.items()}
            for _ in range(REPLY_TOKENS):
                if unread:
                    unread = _step(network, tokenizer, unread, texts)
                advance(len(group))
            replies += [
                RatedPrompt(text, [range(len(prompt), len(text))])
                for prompt, text in zip(group, texts.values(), strict=True)
            ]
    return replies


def _step(
    network: Network, tokenizer: Tokenizer, unread: dict[Session, list[int]], texts: dict[Session, list[int]]
) -> dict[Session, list[int]]:
    """Add a token to each text, in one batch. Returns those tokens, of the sessions that go on."""
    last_rows = network.ops.stack([hidden[-1:] for hidden in append(unread)])
    chosen = dict(zip(unread, np.argmax(next(iter(unread)).logits_of(last_rows), 1).tolist(), strict=True))
    for session, token in chosen.items():
        texts[session].append(token)
    return {
        session: [token]
        for session, token in chosen.items()
        if token not in tokenizer.stop_ids and len(texts[session]) < session.context
    }


def _prompts(network: Network, tokenizer: Tokenizer) -> list[list[int]]:
    if not can_render_chats(network.file):
        return [tokenizer.encode(f"Question: {request}\nAnswer:", add_eos=False) for request in REQUESTS]
    template = ChatTemplate(network.file, tokenizer, ANY_DAY)
    return [template.ids(template.lay_out([{"role": "user", "content": request}]).text) for request in REQUESTS]
