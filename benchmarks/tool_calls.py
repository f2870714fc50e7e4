"""A tool call cut at every budget, and completed instead of withheld: is it valid, and from which budget is it right?

The request is the weather question that xyntetik-runner's benchmark asks. That checks only that the call parses. This
also checks it against its schema, and that every value that differs from the model's uncut answer is listed as cut,
filled in or settled. It measures no time, and exits with 1 if any check fails.
"""

import argparse
import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

from benchmarks.common import model_file
from testkit.serving import Server, serving

RIGHT = {"city": "Paris", "units": "fahrenheit"}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "units": {"type": "string", "enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "units"],
    "additionalProperties": False,
}
GET_WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": PARAMETERS}
DELETE_FILES = {
    "name": "delete_files",
    "description": "Delete the files under a path.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


class Outcome(NamedTuple):
    arguments: list[Any]  # of each call
    listed: str
    finish_reason: str
    faults: list[str]


def ask(server: Server, budget: int, functions: list[dict[str, Any]], tool_choice: str) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": "What is the weather in Paris? Use fahrenheit."}],
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": tool_choice,
        "temperature": 0,
        "max_tokens": budget,
        "withhold_incomplete": False,
    }
    status, answer = server.ask("/v1/chat/completions", body)
    if status != 200:
        sys.exit(f"the server answered {status}: {answer}")
    return answer["choices"][0] | {"tokens": answer["usage"]["completion_tokens"]}


def outcome_at(server: Server, budget: int, uncut: dict[str, Any]) -> Outcome:
    choice = ask(server, budget, [GET_WEATHER], "required")
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    arguments = [json.loads(call["arguments"]) for call in calls]
    values = choice.get("incomplete", {}).get("values", ())
    listed = {value["pointer"]: value["how"] for value in values if value["call"] == 0}
    is_cut = choice["finish_reason"] == "length"
    checks = {
        "no call to get_weather": {call["name"] for call in calls} == {"get_weather"},
        "invalid": all(map(jsonschema.Draft202012Validator(PARAMETERS).is_valid, arguments)),
        "content": not choice["message"]["content"],
        "finish_reason": choice["tokens"] == budget
        if is_cut
        else choice["finish_reason"] == "tool_calls" and not values,
        "a changed value is not listed": all(
            f"/{key}" in listed for first in arguments[:1] for key in uncut if first.get(key) != uncut[key]
        ),
    }
    described = ", ".join(f"{pointer} {how}" for pointer, how in listed.items())
    return Outcome(arguments, described, choice["finish_reason"], [name for name, holds in checks.items() if not holds])


def measure(path: Path, budgets: int) -> bool:
    with serving(path, "--parallel", 1, "--ctx", 1024) as server:
        uncut = outcome_at(server, 256, {}).arguments[0]
        outcomes = [outcome_at(server, budget, uncut) for budget in range(1, budgets + 1)]
        choices = [ask(server, 1, [DELETE_FILES, GET_WEATHER], choice) for choice in ("auto", "required")]
    made_up = sum(len(choice["message"].get("tool_calls", ())) for choice in choices)

    print(f"\n{path.name}\n\n| Budget | Arguments | Listed | finish_reason | Faults |\n|---|---|---|---|---|")
    for outcome, group in groupby(enumerate(outcomes, 1), lambda pair: pair[1]):
        run = [budget for budget, _ in group]
        cells = (
            f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]),
            " and ".join(map(json.dumps, outcome.arguments)),
            outcome.listed,
            outcome.finish_reason,
            ", ".join(outcome.faults),
        )
        print(f"| {' | '.join(cells)} |")
    passed = sum(not outcome.faults for outcome in outcomes)
    print(f"\n{passed} of {budgets} budgets pass.")
    for key, right in RIGHT.items():
        wrong = [at for at, outcome in enumerate(outcomes, 1) if [a.get(key) for a in outcome.arguments[:1]] != [right]]
        first = max(wrong, default=0) + 1
        print(f"{key} is right from a budget of {first}." if first <= budgets else f"{key} is wrong at {budgets}.")
    print(f"With delete_files declared first and one token, {made_up} calls are made.")
    return passed == budgets and not made_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="by default, SmolLM2-135M and granite in Q8_0")
    parser.add_argument("--budgets", type=int, default=64)
    options = parser.parse_args()
    paths = options.models or [model_file(family, "Q8_0") for family in ("smollm2", "granite")]
    results = [measure(path, options.budgets) for path in paths]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
