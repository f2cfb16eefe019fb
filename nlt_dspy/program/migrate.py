"""Turning each older format's JSON into the next. It runs once, on opening, and nothing else knows of old formats."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from nlt_dspy.errors import InputError, StaleWarning
from nlt_dspy.program.task import DEFAULT_EMBEDDER
from nlt_dspy.program.weights import DIALOGUE_FLAGS, GIST, Packed

Json = dict[str, Any]
_STOCK_EMBEDDER = "Xenova/all-MiniLM-L6-v2"  # The default until format 4.

# Until format 3, a model's weights were a list in these orders, with the bias last.
_FEATURES = ("description", "name_token", "description_terms", "name_terms", "ridge_head", "nearest_rows", "keyword")
_MODELS = {"prior": _FEATURES[:4], "full": _FEATURES, "wordless": ("description", "name_token", "nearest_rows")}
_DIALOGUE_MODELS = {
    "due": ("head", "asked", "other_tool", "assent_if_asked", "first_assent_if_asked", "other_tool_if_assent"),
    "which": ("head", "lead", "alone", "offer_if_silent", "top_offer_if_silent", "top_offer_if_assent"),
    "opening": ("dialogue", "alone"),
}


def migrated(version: int, program: Json, where: str) -> Json:
    """A stored program, without its `format` key, as the current format has it."""
    try:
        for step in _STEPS[version - 1 :]:
            program = step(program, where)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{where}: screen: these weights are damaged. Restore the file or compile again.") from None
    return program


def _to_format_2(program: Json, where: str) -> Json:
    fitted = program.get("fitted_for")
    scored = isinstance(fitted, dict) and (fitted.get("basis") in ("probabilities", "scale") or program.get("screen"))
    # Format 1 does not say whether calibration was kept, so a lost one cannot be refused outright.
    if scored and not program.get("calibration"):
        warnings.warn(
            f"{where}: calibration: is missing, so every threshold is 0.5. Restore the file if it was edited, or "
            "compile it again.",
            stacklevel=6,
        )
    return program | {"layout": 1}


def _to_format_3(program: Json, where: str) -> Json:
    program = {key: value for key, value in program.items() if key != "layout"}
    return program | {"screen": _named_screen(program["screen"])} if program.get("screen") else program


def _named_screen(old: Json) -> Json:
    new = dict(old)
    blend = new["model"] = dict(new.pop("blend"))
    about, heads, centroids = (Packed.model_validate(new.pop(key)).array for key in ("about", "heads", "centroids"))
    width = about.shape[-1]
    for key, names in _MODELS.items():
        if weights := blend.pop(key, None):
            blend[key] = _named([*names, *(f"mean_{name}" for name in names)], weights)
    fitted = blend["fitted"] = blend.pop("full")
    blend["rivalry"] = _named(("logit", "lead"), blend.get("rivalry", (1, 0, 0)))
    keyword = heads[:, :width] / np.maximum(np.linalg.norm(heads[:, :width], axis=1, keepdims=True), 1e-9)
    if new.pop("version", 1) == 1:
        new["usage"] = {"pooling": "mean", "prefix": "", "window": 128, "quantized": False}
    if not (anchors := new.pop("anchors", None)):
        # Without anchors, `nearest_rows` was a dot product with a centroid. That is linear, so the head takes it over.
        centroids = np.pad(centroids, ((0, 0), (0, heads.shape[1] - width)))
        heads = fitted.pop("ridge_head") * heads + fitted.pop("mean_ridge_head") * heads.mean(axis=0)
        heads += fitted.pop("nearest_rows") * centroids + fitted.pop("mean_nearest_rows") * centroids.mean(axis=0)
        fitted["ridge_head"], centroids, anchors = 1.0, centroids[:, :0], Packed.of(np.zeros((0, width))).model_dump()
    arrays = {"description": about[:, 0], "name": about[:, 1], "head": heads}
    arrays |= {"keyword": keyword, "kernel_weights": centroids}
    new["by_tool"] = {name: Packed.of(array).model_dump() for name, array in arrays.items()} | {"bias": new.pop("bias")}
    new["shared"] = {"peak_centre": new.pop("centre"), "anchors": anchors}
    if new.get("dialogue"):
        dialogue = new["dialogue"] = dict(new["dialogue"])
        for key, names in _DIALOGUE_MODELS.items():
            dialogue[f"{key}_model"] = _named(names, dialogue.pop(f"{key}_blend"))
    return new


def _named(names: Sequence[str], weights: Sequence[float]) -> Json:
    return dict(zip([*names, "bias"], weights, strict=True))


def _to_format_4(program: Json, where: str) -> Json:
    """The built-in encoder takes the place of the tagger and the rules. The weights keep their own embedder."""
    if program.get("screen"):
        advice = "its screen is from an older version, and a new one would do better. Compile it again from its task."
        warnings.warn(f"{where}: {advice}", StaleWarning, stacklevel=6)
    if not isinstance(task := program.get("task"), dict):
        return program
    if isinstance(settings := task.get("screen", {}), dict):
        # Nothing was learned with it, or else it is named.
        uses_stock = settings.get("embedder", _STOCK_EMBEDDER) == _STOCK_EMBEDDER
        learned = program.get("screen") or (program.get("fitted_for") or {}).get("embedder")
        if uses_stock:
            task = task | {"screen": settings | {"embedder": _STOCK_EMBEDDER if learned else DEFAULT_EMBEDDER}}
    if not program.get("screen"):
        return program | {"task": task}
    screen = dict(program["screen"])
    screen["model"] = {key: value for key, value in screen["model"].items() if key != "prior"}
    mentions = screen.pop("mentions", None)
    demanding = [tool["name"] for tool in task["tools"] if tool.get("min_recall")]
    screen["spared"] = demanding if mentions is None else mentions.get("spared", [])
    # Its thresholds were fitted with questions counted. A bias past 2 logits overruled the tagger, so those count too.
    bias = (mentions or {}).get("bias", {})
    kinds = {"refused": ("refusal", "retracted"), "mentioned": ("done", "condition", "reported")}
    counted = {stance: min(-min(bias.get(kind, 0) for kind in tags) / 2 - 1, 1) for stance, tags in kinds.items()}
    screen["counted"] = {"questioned": 1.0} | {stance: share for stance, share in counted.items() if share > 0}
    if screen.get("dialogue"):
        screen["dialogue"] = _with_shared_inputs(screen["dialogue"], *screen["by_tool"]["name"]["shape"])
    return program | {"task": task, "screen": screen}


def _with_shared_inputs(old: Json, tools: int, width: int) -> Json:
    """A dialogue's two kinds of head each had their own inputs. Each now has zeros for the others."""
    new = dict(old)
    due, which = (Packed.model_validate(new.pop(key)).array for key in ("due", "which"))
    known, added = 3 * width + 2 * tools + DIALOGUE_FLAGS, 2 * width + 2 * GIST + 2 * tools
    due = np.concatenate([due[:known], np.zeros(added), due[known:]])
    message, said, recent, last, ever, just, bias = np.hsplit(which, np.cumsum([width, width, 2 * width, *[tools] * 3]))
    before, flags = np.zeros((tools, width)), np.zeros((tools, DIALOGUE_FLAGS))
    which = np.hstack([0.5 * message, said, before, last * 0.5 / 0.4, just, flags, recent, ever])
    which = np.hstack([which, np.zeros((tools, len(due) - which.shape[1] - 1)), bias])
    # The encoder reads an offer with its answer, so the screen's own score stands in for the features of offers.
    model = dict(new["due_model"])
    model["assent_if_asked"] = model.get("assent_if_asked", 0) + model.pop("first_assent_if_asked", 0)
    model["alone"] = model.pop("other_tool", 0)
    # The chance that a call is due was squared, and a squared sigmoid of x is near that of 1.3 x - 1.2.
    model = {name: 1.3 * weight for name, weight in model.items() if name != "other_tool_if_assent"}
    new["due_model"] = model | {"bias": model["bias"] - 1.2}
    new["which_model"] = {name: weight for name, weight in new["which_model"].items() if "offer_" not in name}
    arrays = {"axes": np.zeros((0, known + added + 1)), "heads": np.vstack([due, which])}
    return new | {name: Packed.of(array).model_dump() for name, array in arrays.items()}


_STEPS = (_to_format_2, _to_format_3, _to_format_4)
