"""`qrefit bench`: the product's own benchmarks, on the hardware at hand."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from qrefit._cli.options import Json
from qrefit._cli.reporting import err, out, print_json
from qrefit._errors import QrefitError

Row = dict[str, Any]


class Part(str, enum.Enum):
    """A part of the benchmark that can be run alone."""

    kernels = "kernels"
    sync = "sync"
    growth = "growth"
    delta = "delta"


Parts = Annotated[list[Part] | None, typer.Argument(help="Which benchmarks. By default, all.", show_default=False)]
Formats = Annotated[list[str] | None, typer.Option("--format", metavar="FORMAT", help="Only this one. Repeatable.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Measure the CPU, even where there is a GPU.")]
Layers = Annotated[
    int | None, typer.Option(min=1, max=1000, help="Of the model in sync and delta.", show_default=False)
]


def _rows(part: Part, device: Any, formats: list[str], layers: int | None) -> Iterator[Row]:
    from qrefit._bench import delta, kernels, sync

    shape = sync.base_shape(device)
    shape = dataclasses.replace(shape, layers=layers or shape.layers)
    if part is Part.kernels:
        for each in kernels.measure_kernels(device, formats=formats):
            speed = {"GB/s": each.bandwidth / 1e9, "% of copy": 100 * each.share_of_copy}
            yield {"input": str(each.workload), "format": each.format, "ms": 1e3 * each.seconds, **speed}
    elif part is Part.sync:
        for format in formats:
            for experts in ("separate", "stacked"):
                result = sync.measure_embedded(shape, format, device, stacked=experts == "stacked")
                times = {"first ms": result.first_seconds, "ms": result.seconds, "pause ms": result.pause_seconds}
                sent = {"format": format, "experts": experts, "MB": result.bytes_sent / 1e6}
                yield sent | {name: 1e3 * seconds for name, seconds in times.items()}
    elif part is Part.growth:
        for size, result in sync.measure_growth(device, formats[0]):
            model = {"format": formats[0], "layers": size.layers, "experts": size.experts, "width": size.width}
            yield model | {"MB": result.bytes_sent / 1e6, "ms": 1e3 * result.seconds}
    else:
        versions = delta.one_step_apart(shape, device)
        for format in formats:
            cost = delta.measure_delta(shape, format, versions)
            times = {"quantize": cost.quantize_seconds, "delta": cost.delta_seconds, "coding": cost.coding_seconds}
            sizes = {
                "% changed": 100 * cost.changed_share,
                "times smaller": cost.image_bytes / max(cost.coded_bytes, 1),
            }
            yield {"format": format} | {f"{name} ms": 1e3 * seconds for name, seconds in times.items()} | sizes


def _table(part: Part, rows: list[Row]) -> Table:
    table = Table(title=part.value, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, value in rows[0].items():
        table.add_column(name, justify="left" if isinstance(value, str) else "right")
    for row in rows:
        table.add_row(*(f"{v:,.{1 if v >= 10 else 3}f}" if isinstance(v, float) else str(v) for v in row.values()))
    return table


def bench(
    parts: Parts = None, format: Formats = None, cpu: Cpu = False, layers: Layers = None, json: Json = False
) -> None:
    """Time the kernels, whole syncs into the embedded engine, their growth with the model, and deltas."""
    import torch

    from qrefit._formats import families, get_format

    formats = [get_format(name).name for name in format or families()]
    device = torch.device("cuda", 0) if torch.cuda.is_available() and not cpu else torch.device("cpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"
    results: dict[str, Any] = {"device": name, "torch": torch.__version__}
    if not json:
        out.print(f"{name}, PyTorch {torch.__version__}\n")
    for part in dict.fromkeys(parts or Part):
        try:
            with err.status(f"Measuring {part.value}"):
                results[part.value] = list(_rows(part, device, formats, layers))
        except torch.OutOfMemoryError:
            raise QrefitError(
                f"The GPU has no room for the {part.value} benchmark. Leave it out, or use --cpu."
            ) from None
        if not json:
            out.print(_table(part, results[part.value]))
    if json:
        print_json(results)
