"""`qrefit mismatch`: how far a recipe's rollouts are from the trainer."""

import math
import warnings
from dataclasses import asdict, replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress

from qrefit._cli.options import Frozen, Ignore, Json, Linear, Model, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._cli.push import ApiKey
from qrefit._cli.reporting import out, print_json, printable, progress
from qrefit._errors import QrefitError, RecipeError

if TYPE_CHECKING:
    from qrefit._mismatch.layers import Advice, Layer
    from qrefit._mismatch.study import Result, Study
    from qrefit._recipe import Recipe


def _option(name: str, help: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(name, help=help, rich_help_panel=panel, **settings)


Urls = Annotated[
    list[str] | None,
    _option(
        "--url", "A server to measure, under its own recipe. Repeatable: a BF16 one gives the floor.", metavar="URL"
    ),
]
Sync = Annotated[bool, _option("--sync", "Replace the servers' weights with MODEL's first.")]
WeightOnly = Annotated[bool, _option("--weight-only", "Leave activations alone, as Marlin does.", "Recipe")]
Prompts = Annotated[
    Path | None, _option("--prompts", "Text or JSON Lines, a prompt a line.", "Sampling", metavar="FILE")
]
Raw = Annotated[bool, _option("--raw", "Do not put text prompts into the chat template.", "Sampling")]
Sequences = Annotated[int, _option("--sequences", "How many to sample from each engine.", "Sampling", min=8, max=65536)]
MaxTokens = Annotated[
    int, _option("--max-tokens", "The most tokens to sample for each.", "Sampling", min=1, max=1 << 20)
]
BatchSize = Annotated[int, _option("--batch-size", "How many to sample at once.", "Sampling", min=1)]
Seed = Annotated[int, _option("--seed", "For the embedded engine.", "Sampling", min=0, max=2**32)]
Device = Annotated[str | None, _option("--device", "For the trainer and the embedded engine.", metavar="DEVICE")]
ByLayer = Annotated[bool, _option("--by-layer", "Rank one recipe's layers, and find an ignore list.")]
Target = Annotated[
    float | None,
    _option("--target-k3", "What that list must reach without QAT. By default, half the recipe's.", metavar="K3"),
]
Plot = Annotated[Path | None, _option("--plot", "Draw the results: .png, .svg or .pdf.", metavar="FILE")]


def mismatch(
    model: Model,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
    weight_only: WeightOnly = False,
    url: Urls = None,
    api_key: ApiKey = None,
    sync: Sync = False,
    prompts: Prompts = None,
    raw: Raw = False,
    sequences: Sequences = 64,
    max_tokens: MaxTokens = 32,
    batch_size: BatchSize = 64,
    seed: Seed = 0,
    device: Device = None,
    by_layer: ByLayer = False,
    target_k3: Target = None,
    plot: Plot = None,
    json: Json = False,
) -> None:
    """Sample from a rollout engine, and compare with the trainer without and with QAT. By default, every format."""
    from qrefit._mismatch.plot import check_plot, draw
    from qrefit._mismatch.prompts import read_prompts

    urls, named = list(dict.fromkeys(url or ())), any(option is not None for option in (recipe, linear, moe))
    by_layer |= target_k3 is not None
    if urls and (named or ignore or frozen or scale_rule):
        raise RecipeError("A server is measured under its own recipe. Leave out either --url or the recipe's options.")
    if sync and not urls:
        raise QrefitError("--sync replaces a server's weights, and there is no --url.")
    if (by_layer or scale_rule) and not (named or urls):
        raise RecipeError("--by-layer and --scale-rule need one recipe. Give --linear, --moe or --recipe.")
    if target_k3 is not None and not 0 < target_k3 < math.inf:
        raise QrefitError(f"--target-k3 is {target_k3}. Give a number above 0, such as 0.005.")
    if plot:
        check_plot(plot)
    listed = read_prompts(prompts) if prompts else None

    from qrefit._mismatch.study import Study

    given = build_recipe(recipe, linear, moe, ignore, frozen, scale_rule)
    sizes = {"sequences": sequences, "max_tokens": max_tokens, "batch_size": batch_size}
    study = Study(model, listed, seed=seed, raw=raw, device=device, **sizes)
    recipes = (
        [given] if named else [replace(r, ignore=given.ignore, frozen=given.frozen) for r in study.usual_recipes()]
    )
    if weight_only:
        recipes = list(dict.fromkeys(replace(each, activations=False) for each in recipes))
    with progress() as bars, warnings.catch_warnings():
        warnings.simplefilter("once", UserWarning)
        if urls:
            engines = [(each, study.prepare_server(each, api_key, sync=sync)) for each in urls]
            if weight_only:
                engines = [(each, replace(served, activations=False)) for each, served in engines]
        else:
            engines = [("", each) for each in _quantizing(study, recipes)]
        if by_layer and sum(study.quantizes(each) for _, each in engines) != 1:
            raise RecipeError("--by-layer ranks the layers of one recipe. Give the --url of one quantized server.")
        floor, results, ranking = _measure(study, engines, api_key, bars, by_layer, target_k3)

    layers, advice = ranking or ([], None)
    if json:
        _print_json(model, floor, results, layers, advice)
    else:
        _print_tables(model, floor, results, layers, advice)
    if plot:
        draw(plot, printable(model), floor, results, layers)
    if advice and not advice.met:
        raise typer.Exit(1)


def _quantizing(study: "Study", recipes: "list[Recipe]") -> "list[Recipe]":
    """An embedded engine for the floor is measured in any case."""
    useful = [recipe for recipe in recipes if study.quantizes(recipe)]
    idle = {recipe.linear or recipe.moe for recipe in recipes if recipe not in useful} - {None}
    if idle:
        message = (
            f"{' and '.join(sorted(map(str, idle)))} would quantize no layer of this model. `qrefit plan` says why."
        )
        if not useful:
            raise RecipeError(message)
        warnings.warn(message, stacklevel=2)
    return useful


def _measure(
    study: "Study",
    engines: "list[tuple[str, Recipe]]",
    api_key: str | None,
    bars: Progress,
    by_layer: bool,
    target: float | None,
) -> "tuple[Result, list[Result], tuple[list[Layer], Advice] | None]":
    from qrefit._mismatch.layers import Attribution
    from qrefit._recipe import Recipe

    engines = sorted(engines, key=lambda engine: study.quantizes(engine[1]))
    if not engines or study.quantizes(engines[0][1]):
        engines.insert(0, ("", Recipe()))
    results = []
    for url, recipe in bars.track(engines, description="Sampling and scoring"):
        rollout = study.sample_server(url, recipe, api_key) if url else study.sample_embedded(recipe)
        results.append(study.result(rollout))
    if not by_layer:
        return results[0], results[1:], None
    attribution = Attribution(study, rollout.recipe, rollout.samples)
    task = bars.add_task("Quantizing one layer at a time", total=len(attribution.units))
    layers = attribution.rank(lambda: bars.advance(task))
    bars.add_task("Trying ignore lists", total=None)
    advice = attribution.advise(layers, target or results[-1].without_qat.k3 / 2, results[-1])
    return results[0], results[1:], (layers, advice)


def _print_json(
    model: str, floor: "Result", results: "list[Result]", layers: "list[Layer]", advice: "Advice | None"
) -> None:
    from qrefit._mismatch.report import as_json

    document = {"model": model, "floor": as_json(floor), "recipes": [as_json(result) for result in results]}
    if advice:
        document["layers"] = [asdict(layer) for layer in layers]
        document["advice"] = asdict(advice) | {"result": as_json(advice.result)}
    print_json(document)


def _print_tables(
    model: str, floor: "Result", results: "list[Result]", layers: "list[Layer]", advice: "Advice | None"
) -> None:
    from qrefit._mismatch.report import figure, layer_table, recipe_table
    from qrefit._mismatch.study import EMBEDDED

    def say(text: str) -> None:
        out.print(printable(text), soft_wrap=True)

    say(
        f"{model}: {floor.without_qat.sequences} sequences an engine, {floor.without_qat.tokens:,} tokens for the floor"
    )
    out.print()
    out.print(recipe_table(floor, [*results, *([advice.result] if advice and advice.ignore else [])]))
    out.print()
    say("p99 and max are of a token's importance ratio or its inverse, whichever is larger.")
    served = [result for result in (floor, *results) if result.engine != EMBEDDED]
    for result in served:
        say(f"{result.name} is from {result.engine}.")
    if served and floor.engine == EMBEDDED:
        say("The floor is the embedded engine's, whose kernels are the trainer's. A server's own is usually higher:")
        say("to measure it, add the --url of a BF16 server.")
    if any(result.recipe.moe and result.without_qat.rerouted is None for result in served):
        say("For `rerouted`, start the server with --enable-return-routed-experts.")
    for result in served:
        if result.recipe.activations and result.with_qat and result.with_qat.low > result.without_qat.high:
            say(f"QAT makes {result.name} worse: the server rounds activations otherwise. Try --weight-only.")
    if advice:
        out.print()
        out.print(layer_table(layers))
        out.print()
        reached, target = figure(advice.result.without_qat.k3), figure(advice.target)
        if not advice.met:
            say(f"No list was found that meets a k3 of {target} without QAT. The last one tried gave {reached}:")
        elif advice.ignore:
            say(f"Without QAT, this list gives a k3 of {reached} on the embedded engine. The target is {target}.")
        else:
            say(f"The recipe's k3 of {reached} meets the target of {target} as it is.")
        names = [f"  - {dumps(name)}" for name in advice.result.recipe.ignore]
        out.print("\n".join(["ignore:", *names]) if names else "ignore: []", soft_wrap=True)
