"""The tokenizer's routes, in the layout that lm-eval expects of vLLM."""

from typing import Any

from starlette.responses import Response

from engine.serving.server.errors import ApiError, json_response
from engine.serving.server.fields import Fields
from engine.serving.server.service import Service

MOST_CHARACTERS = 1 << 22  # lm-eval tokenises whole documents, so the context is no limit


def tokenizer_info(service: Service) -> dict[str, Any]:
    tokenizer = service.tokenizer
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    spellings = {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
    template = service.file.get("tokenizer.chat_template")
    return spellings | {
        "add_bos_token": tokenizer.adds_bos,
        "chat_template": template if isinstance(template, str) else None,
        "model_max_length": service.context,
    }


def tokenize(service: Service, fields: Fields) -> Response:
    text = fields.text("prompt")
    add_bos, parse_special = fields.flag("add_special_tokens", True), fields.flag("parse_special", True)
    fields.finish(inert=("model",))
    if len(text) > MOST_CHARACTERS:
        raise ApiError(f"the text has {len(text):,} characters. Send up to {MOST_CHARACTERS:,} at once.", "prompt")
    ids = service.encode(text, add_bos=add_bos, parse_special=parse_special)
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": service.context})


def detokenize(service: Service, fields: Fields) -> Response:
    given = fields.take("tokens")
    fields.finish(inert=("model",))
    if isinstance(given, list) and len(given) > MOST_CHARACTERS:
        raise ApiError(f"there are {len(given):,} tokens. Send up to {MOST_CHARACTERS:,} at once.", "tokens")
    return json_response({"prompt": service.tokenizer.decode(fields.token_ids("tokens", given, service.vocabulary))})
