"""`qrefit plan`: what a recipe does to a model, from its configuration alone."""

import dataclasses
import re
import statistics
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qrefit._cli.options import Frozen, Ignore, Json, Linear, Model, Moe, RecipeFile, ScaleRule, build_recipe
from qrefit._cli.reporting import out, print_json, printable
from qrefit._errors import QrefitError, RecipeError

if TYPE_CHECKING:
    from qrefit._manifest import Entry, Manifest
    from qrefit._plan.boxes import Share

_IN_BLOCKS = re.compile(r"(.*?\.(?:\d+|\{[\d, -]+\}))\.(.+)")
_MAX_RANKS = 4096
_MAX_LISTED_RANKS = 8
_ESTIMATE = (
    "This is an estimate, for FSDP2 with stacked experts and SGLang's usual splits. "
    "SyncReport.bytes_by_rank is the measurement."
)


def _option(metavar: str, help: str, panel: str = "Traffic") -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


def sglang_shares(manifest: "Manifest", tp_size: int, ep_size: int) -> list["Share"]:
    """An estimate of what each rank of an engine needs. Raises if SGLang could not split the model in this way."""
    from qrefit._manifest import naming
    from qrefit._plan.estimate import Split, even_shares
    from qrefit.engines.sglang import _splits

    config, sizes = manifest.config or {}, {"tp_size": tp_size, "ep_size": ep_size}
    for misfit in _splits.cut_blocks(manifest.entries, config, sizes):
        raise RecipeError(misfit.error)

    def splits(entry: "Entry") -> tuple[Split, ...]:
        experts = ((0, ep_size, tp_size // ep_size),) if entry.count > 1 else ()
        if entry.role == "other":
            by_token = naming.judge(entry.name, entry.shape)[1] in (naming.EMBEDDING, naming.HEAD)
            return ((1, tp_size, 1),) if by_token and len(entry.shape) == 2 else experts
        if _splits.leaf_of(entry) == "kv_b_proj":
            return ()  # A rank holds only its own heads, but the share that it learns has all of them.
        ways = _splits._ways(entry, config.get("text_config") or config, sizes)
        dim = 2 if _splits.leaf_of(entry) in _splits.ROW_PARALLEL else 1
        return (*experts, (dim, ways, 1 if experts else tp_size // ways))

    return even_shares(manifest.entries, tp_size, splits)


def _traffic(manifest: "Manifest", sizes: dict[str, int], gbps: float | None) -> dict[str, Any]:
    from qrefit._plan.estimate import even_layouts, fsdp2_splits
    from qrefit._plan.tiles import plan_tiles
    from qrefit._plan.traffic import count_traffic

    entries, ranks = manifest.entries, sizes["trainer_ranks"]
    shares = sglang_shares(manifest, sizes["tp_size"], sizes["ep_size"])
    tiles = plan_tiles(entries, even_layouts(entries, ranks, lambda entry: fsdp2_splits(entry, ranks)))
    traffic = count_traffic(entries, tiles, ranks, shares)
    counts = dataclasses.asdict(traffic) | {"received": traffic.received * sizes["replicas"]}
    seconds = None if gbps is None else traffic.seconds(gbps)
    return {"note": _ESTIMATE, **sizes, **counts, "link_gbps": gbps, "seconds": seconds}


def _checked_sizes(gbps: float | None, **given: int | None) -> dict[str, int] | None:
    """The numbers of ranks, or None if no option asks for the traffic."""
    sizes = {name: 1 if size is None else size for name, size in given.items()}
    for name, size in sizes.items():
        if not 1 <= size <= _MAX_RANKS:
            raise QrefitError(f"--{name.replace('_', '-')} is {size}. Give a number from 1 to {_MAX_RANKS}.")
    if sizes["tp_size"] * sizes["replicas"] > _MAX_RANKS:
        raise QrefitError(f"--tp-size times --replicas may be at most {_MAX_RANKS}. More replicas add no traffic.")
    if gbps is not None and not 1e-3 <= gbps <= 1e6:
        raise QrefitError(f"--link-gbps is {gbps:g}. Give one rank's speed in Gbit/s, from 0.001 to 1000000.")
    return sizes if gbps or any(given.values()) else None


def _print_traffic(traffic: dict[str, Any]) -> None:
    table = Table("Bytes of a sync", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in ("Ranks", "Least", "Median", "Most", "Total"):
        table.add_column(column, justify="right")
    labels = {"sent": "Trainer to engines", "seams": "Trainer to trainer", "received": "Engines receive"}
    for key, label in labels.items():
        counts = traffic[key]
        spread = min(counts), statistics.median_low(counts), max(counts), sum(counts)
        table.add_row(label, str(len(counts)), *map(decimal, spread))
        if 1 < len(counts) <= _MAX_LISTED_RANKS and any(counts):
            for rank, count in enumerate(counts):
                table.add_row(f"  rank {rank}", "", "", "", "", decimal(count), style="dim")
    out.print("", table, "")
    if gbps := traffic["link_gbps"]:
        out.print(f"At {gbps:g} Gbit/s for each rank, a sync takes at least {traffic['seconds']:,.3f} s.")
    out.print(_ESTIMATE, soft_wrap=True)


def plan(
    model: Model,
    recipe: RecipeFile = None,
    linear: Linear = None,
    moe: Moe = None,
    ignore: Ignore = None,
    frozen: Frozen = None,
    scale_rule: ScaleRule = None,
    json: Json = False,
    engine: Annotated[str | None, _option("NAME", "sglang or vllm: show what a launch would do.", "Launch")] = None,
    gpu: Annotated[str | None, _option("GPU", "Such as h100, b200 or 9.0. By default this host's.", "Launch")] = None,
    trainer_ranks: Annotated[int | None, _option("N", "The ranks of an FSDP2 trainer. 1 by default.")] = None,
    tp_size: Annotated[int | None, _option("N", "All the ranks of one engine. 1 by default.")] = None,
    ep_size: Annotated[int | None, _option("N", "The groups of them that share out the experts. 1 by default.")] = None,
    replicas: Annotated[int | None, _option("N", "How many such engines there are. 1 by default.")] = None,
    link_gbps: Annotated[float | None, _option("GBPS", "Each rank's link in Gbit/s, for a sync's time.")] = None,
) -> None:
    """Show each group of layers with its format, the reason, and its size before and after. Loads no weights.

    Without a format, a quantized checkpoint is shown as it is stored.
    With any of the traffic options, also estimate the bytes that each rank sends or receives in a sync.
    """
    from qrefit._cli.planned import planned
    from qrefit._link.costs import memory_costs
    from qrefit._manifest.overview import overview

    sizes = _checked_sizes(link_gbps, trainer_ranks=trainer_ranks, tp_size=tp_size, ep_size=ep_size, replicas=replicas)
    splits = {name: size for name, size in (("tp_size", tp_size), ("ep_size", ep_size)) if size}
    asked = build_recipe(recipe, linear, moe, ignore, frozen, scale_rule)
    manifest, launch, stored = planned(model, asked, engine, gpu, splits)
    rows = overview(manifest.entries)
    before, after = sum(row.bytes_before for row in rows), sum(row.bytes_after for row in rows)
    costs = memory_costs(manifest)
    traffic = _traffic(manifest, sizes, link_gbps) if sizes else None
    if json:
        about: dict[str, Any] = {"model": model, "recipe": manifest.recipe._to_dict(), "digest": manifest.digest}
        groups = [dataclasses.asdict(row) for row in rows]
        memory = [dataclasses.asdict(cost) for cost in costs]
        about |= {"bytes_before": before, "bytes_after": after, "groups": groups, "memory": memory}
        more = {"traffic": traffic, "launch": launch, "stored": stored}
        print_json(about | {key: value for key, value in more.items() if value})
        return

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("Layers", overflow="fold")
    table.add_column("Format", no_wrap=True)
    table.add_column("Reason", overflow="fold", max_width=40)
    table.add_column("Before", justify="right", no_wrap=True)
    table.add_column("After", justify="right", no_wrap=True)
    heading = ""
    for row in rows:
        # Names are long and terminals narrow, so rows that share their blocks go under one heading.
        label = re.sub(r",(?=\S)", ", ", printable(row.layers))
        if split := _IN_BLOCKS.fullmatch(label):
            if split[1] != heading:
                table.add_row(Text(split[1]))
            heading, label = split[1], split[2]
        else:
            heading = ""
        table.add_row(
            Padding.indent(Text(label), 2 if heading else 0),
            Text(row.format, style="green") if row.format else Text("-", style="dim"),
            Text(printable(row.reason) + (", frozen" if row.frozen else "")),
            decimal(row.bytes_before),
            decimal(row.bytes_after),
        )
    table.add_row("Total", "", f"{after / before:.0%} of the size", decimal(before), decimal(after), style="bold")
    out.print(table)
    modes = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    modes.add_column("Extra memory")
    for column in ("Trainer", "in a sync", "Engine", "in a sync"):
        modes.add_column(column, justify="right")
    for cost in costs:
        modes.add_row(cost.mode, *map(decimal, dataclasses.astuple(cost)[1:]))
    out.print("", modes)
    if traffic:
        _print_traffic(traffic)
    if launch:
        flags = " ".join(f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in launch.items())
        out.print("", Text(printable(f"The launch gets {flags}")), soft_wrap=True)
    if stored:
        out.print("", Text(printable(stored)), soft_wrap=True)
    elif not (manifest.recipe.linear or manifest.recipe.moe):
        out.print("Nothing is quantized. Choose formats with --linear and --moe, or give a --recipe.", soft_wrap=True)
