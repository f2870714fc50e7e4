"""The tokenizer's routes, in the layout that lm-eval expects of vLLM."""

from typing import Any

from starlette.responses import Response

from engine.serving.server.errors import ApiError, json_response
from engine.serving.server.fields import Body, check_token_ids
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


class _TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True
    parse_special: bool = True
    model: Any = None


def tokenize(service: Service, document: dict[str, Any]) -> Response:
    body = _TokenizeBody.read(document)
    if (count := len(body.prompt)) > MOST_CHARACTERS:
        raise ApiError(f"the text has {count:,} characters. Send up to {MOST_CHARACTERS:,} at once.", "prompt")
    ids = service.encode(body.prompt, add_bos=body.add_special_tokens, parse_special=body.parse_special)
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": service.context})


class _DetokenizeBody(Body):
    tokens: Any
    model: Any = None


def detokenize(service: Service, document: dict[str, Any]) -> Response:
    ids = _DetokenizeBody.read(document).tokens
    if isinstance(ids, list) and len(ids) > MOST_CHARACTERS:
        raise ApiError(f"there are {len(ids):,} tokens. Send up to {MOST_CHARACTERS:,} at once.", "tokens")
    check_token_ids("tokens", ids, service.vocabulary)
    return json_response({"prompt": service.tokenizer.decode(ids)})
