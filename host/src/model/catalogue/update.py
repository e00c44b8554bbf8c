#!/usr/bin/env python3
"""Makes models.tsv afresh from the model lists of two MIT-licensed packages. It needs npm and pip.

Pi's list decides, and LiteLLM's adds older models, cloud platforms and how Claude thinks. Where the two
differ, the larger window and the higher prices are taken, so that a cost limit errs on the safe side.
Neither package is installed or run.
"""

import argparse
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Json = dict[str, Any]
# US dollars for a million tokens: input, output, read from the cache, written to it.
Prices = tuple[float, float, float | None, float | None]

PI_PROVIDERS = {
    "amazon-bedrock": "bedrock",
    "anthropic": "anthropic",
    "azure": "azure",
    "deepseek": "deepseek",
    "google": "gemini",
    "google-vertex": "vertex",
    "groq": "groq",
    "mistral": "mistral",
    "openai": "openai",
    "openrouter": "openrouter",
    "xai": "xai",
}
LITELLM_PROVIDERS = {
    **{
        name: name
        for name in ("anthropic", "azure", "deepseek", "gemini", "groq", "mistral", "openai", "xai")
    },
    "bedrock_mantle": "bedrock",
    "vertex_ai": "vertex",
    "vertex_ai-anthropic_models": "vertex",
    "vertex_ai-language-models": "vertex",
}
PI_CHAT_API = re.compile(r"messages|completions|responses|conversations|generative-ai|vertex|converse")
NOT_FOR_AGENTS = re.compile(r"^ft:|:batch$|@default$|audio|realtime|-live|-tts|search|computer-use|-image")
# These providers refuse an effort that a model does not have. Others map it themselves.
STRICT_ABOUT_EFFORT = ("anthropic", "azure", "openai", "xai")


@dataclass
class Model:
    window: int
    output: int
    prices: Prices | None
    # The prices of a request that has more than so many input tokens.
    above: tuple[int, Prices] | None
    traits: set[str] = field(default_factory=set)
    efforts: list[str] = field(default_factory=list)


def download(folder: Path, pi: str, litellm: str) -> None:
    # Named outright, since npm otherwise prefers the newest version that this machine's Node could run.
    view = ["npm", "view", "@earendil-works/pi-ai", "version"]
    pi = pi or subprocess.run(view, check=True, capture_output=True, text=True).stdout.strip()
    subprocess.run(["npm", "pack", "--silent", f"@earendil-works/pi-ai@{pi}"], cwd=folder, check=True)
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, f"litellm=={litellm}" if litellm else "litellm"], cwd=folder, check=True)


def unpack(folder: Path) -> tuple[dict[str, Json], Json, str]:
    """Gives Pi's lists by file name, LiteLLM's list, and the line that credits them."""
    with tarfile.open(next(folder.glob("*.tgz"))) as package:

        def read(path: str) -> Any:
            file = package.extractfile(f"package/{path}.json")
            assert file is not None, path
            return json.load(file)

        lists = {name: read(f"dist/providers/data/{name}") for name in PI_PROVIDERS}
        date = read("dist/providers/data/.manifest")["generatedAt"][:10]
        pi = read("package")["version"]
    wheel = next(folder.glob("litellm-*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        listed = json.loads(archive.read("litellm/model_prices_and_context_window_backup.json"))
    litellm = wheel.name.split("-")[1]
    return lists, listed, f"{date}, from @earendil-works/pi-ai {pi} and LiteLLM {litellm} (both MIT)"


def pi_prices(cost: Json) -> Prices:
    return cost["input"], cost["output"], cost["cacheRead"] or None, cost["cacheWrite"] or None


def pi_efforts(levels: Json) -> list[str]:
    """A level that is not mentioned exists, except for the two highest."""
    usual = [level for level in ("off", "minimal", "low", "medium", "high") if levels.get(level, level)]
    highest = [level for level in ("xhigh", "max") if levels.get(level)]
    return ["none" if level == "off" else level for level in usual + highest]


def pi_claude_traits(entry: Json) -> set[str]:
    """Pi often lists a model before LiteLLM does."""
    compat, levels = entry.get("compat", {}), entry.get("thinkingLevelMap", {})
    always_thinks = levels.get("off", "off") is None
    traits = {
        "adaptive": compat.get("forceAdaptiveThinking"),
        "budget": entry["reasoning"] and not compat.get("forceAdaptiveThinking"),
        "thinks-by-default": always_thinks,
        "always-thinks": always_thinks,
        "no-temperature": compat.get("supportsTemperature") is False,
    }
    return {trait for trait, holds in traits.items() if holds}


def from_pi(lists: dict[str, Json]) -> Iterator[tuple[str, Model]]:
    for file, provider in PI_PROVIDERS.items():
        for entry in (e for api, es in lists[file].items() if PI_CHAT_API.search(api) for e in es.values()):
            name, cost = entry["id"], entry["cost"]
            # Bedrock's other models have these names only in its own API, which turnhost does not speak.
            if provider == "bedrock" and "claude" not in name:
                continue
            # A router's price depends on the model that it picks.
            is_priced = cost["input"] > 0 or name.endswith(":free")
            tier = next(iter(cost.get("tiers", [])), None)
            model = Model(
                entry["contextWindow"],
                entry["maxTokens"],
                pi_prices(cost) if is_priced else None,
                (tier["inputTokensAbove"], pi_prices(tier)) if tier and is_priced else None,
            )
            if "image" in entry["input"]:
                model.traits.add("images")
            if not entry["reasoning"] and provider != "openrouter":
                model.traits.add("no-reasoning")
            if provider in STRICT_ABOUT_EFFORT and "thinkingLevelMap" in entry:
                model.efforts = pi_efforts(entry["thinkingLevelMap"])
            if provider == "anthropic":
                model.traits |= pi_claude_traits(entry)
            yield f"{provider}/{name}", model


def litellm_prices(entry: Json, suffix: str = "") -> Prices | None:
    keys = ["input_cost_per_token", "output_cost_per_token"]
    keys += ["cache_read_input_token_cost", "cache_creation_input_token_cost"]
    read, written, cached, stored = (round(entry.get(key + suffix, 0) * 1e6, 6) or None for key in keys)
    return (read, written, cached, stored) if read and written else None


def litellm_efforts(entry: Json) -> list[str]:
    """For the older models that Pi has dropped. There are none if LiteLLM does not say."""
    if levels := entry.get("reasoning_effort_levels"):
        return list(levels)
    if "supports_none_reasoning_effort" not in entry:
        return []
    usual = ("low", "medium", "high")
    levels = ("none", "minimal", *usual, "xhigh", "max")
    return [level for level in levels if entry.get(f"supports_{level}_reasoning_effort", level in usual)]


def litellm_claude_traits(entry: Json) -> set[str]:
    is_adaptive = entry.get("supports_adaptive_thinking")
    traits = {
        "adaptive": is_adaptive,
        "budget": entry.get("supports_legacy_thinking") or not is_adaptive,
        "thinks-by-default": entry.get("thinking_on_by_default") or entry.get("thinking_always_on"),
        "always-thinks": entry.get("thinking_always_on"),
        "no-temperature": entry.get("supports_sampling_params") is False,
    }
    return {trait for trait, holds in traits.items() if holds}


def from_litellm(listed: Json) -> Iterator[tuple[str, Model]]:
    for key, entry in listed.items():
        provider = LITELLM_PROVIDERS.get(entry.get("litellm_provider"))
        if not provider or entry.get("mode") not in ("chat", "responses"):
            continue
        name = key.removeprefix(entry["litellm_provider"].split("-")[0] + "/")
        is_regional = "/" in name and provider != "groq"
        window, output = entry.get("max_input_tokens"), entry.get("max_output_tokens")
        if is_regional or not (window and output and entry.get("supports_function_calling")):
            continue
        # OpenAI's newer models limit input to the window less the output cap, and that is what is listed.
        if provider in ("azure", "openai") and window + output in (400_000, 1_050_000):
            window += output
        model = Model(int(window), int(output), litellm_prices(entry), None)
        for column in entry:
            tier = re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", column)
            if tier and model.prices and (prices := litellm_prices(entry, tier[1])):
                model.above = (int(tier[2]) * 1000, prices)
        if entry.get("supports_vision"):
            model.traits.add("images")
        if provider == "anthropic":
            model.traits |= litellm_claude_traits(entry)
        if provider in ("azure", "openai"):
            model.efforts = litellm_efforts(entry)
        yield f"{provider}/{name}", model


def merge(lists: dict[str, Json], listed: Json) -> dict[str, Model]:
    models = dict(from_litellm(listed))
    for name, model in from_pi(lists):
        if other := models.get(name):
            model.window = max(model.window, other.window)
            model.traits |= other.traits - {"images"}
            model.efforts = model.efforts or other.efforts
            if other.prices and (not model.prices or sum(other.prices[:2]) > sum(model.prices[:2]) + 1e-6):
                model.prices, model.above = other.prices, other.above
        models[name] = model
    # OpenAI's own list of a model's efforts is the more exact.
    for name, model in models.items():
        if name.startswith("azure/") and (own := models.get(name.replace("azure/", "openai/", 1))):
            model.efforts = own.efforts or model.efforts
    # A model thinks in the same way in each snapshot, and Claude on each platform.
    for name, model in models.items():
        claude = None if name.startswith("openrouter/") else re.search(r"claude-[a-z]+(-\d{1,2}\b)*", name)
        family = f"anthropic/{claude[0]}" if claude else re.sub(r"-\d{4}-\d\d-\d\d$", "", name)
        if own := models.get(family):
            efforts = [effort for effort in own.efforts if not (claude and effort == "minimal")]
            models[name] = replace(model, traits=own.traits, efforts=efforts)
    return {name: model for name, model in models.items() if not NOT_FOR_AGENTS.search(name.split("/", 1)[1])}


def row(name: str, model: Model) -> str:
    def prices(numbers: Prices) -> str:
        return "/".join("-" if number is None else f"{round(number, 6):g}" for number in numbers)

    columns = [
        name,
        str(model.window),
        str(min(model.output, model.window)),
        prices(model.prices) if model.prices else "",
        f"{model.above[0]}:{prices(model.above[1])}" if model.above else "",
        ",".join(sorted(model.traits)),
        ",".join(model.efforts),
    ]
    return "\t".join(column or "-" for column in columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pi", default="", metavar="VERSION", help="default: the newest")
    parser.add_argument("--litellm", default="", metavar="VERSION", help="default: the newest")
    parser.add_argument("--packages", type=Path, metavar="DIR", help="has the tarball and the wheel already")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("models.tsv"), metavar="FILE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.packages:
            download(Path(folder), arguments.pi, arguments.litellm)
        lists, listed, credit = unpack(arguments.packages or Path(folder))
    lines = [
        f"# {credit}",
        "# Made by update.py. Prices are US dollars for a million tokens: input/output/cached/cache_write.",
        "# model, window, output cap, prices, prices above so many input tokens, traits, reasoning efforts",
        *(row(name, model) for name, model in sorted(merge(lists, listed).items())),
    ]
    arguments.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"{len(lines) - 3} models, as of {credit}")


if __name__ == "__main__":
    main()
