"""`qrefit push`."""

import dataclasses
from typing import Annotated

import typer

from qrefit._cli.options import Json
from qrefit._cli.reporting import out, print_json, printable

Weights = Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A BF16 or FP8 checkpoint's folder, or a hub id.")]
Url = Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://127.0.0.1:30000.")]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", metavar="KEY", envvar="QREFIT_API_KEY", help="The server's admin key.")
]


def push(checkpoint: Weights, url: Url, api_key: ApiKey = None, json: Json = False) -> None:
    """Refit a running server with a checkpoint, quantized by the server's recipe."""
    import qrefit
    from qrefit._weights.widened import open_source

    weights = open_source(checkpoint)
    with qrefit.connect(url, api_key=api_key) as link:
        report = link.sync(weights)
    if json:
        print_json(dataclasses.asdict(report))
    else:
        out.print(
            printable(
                f"{url} serves version {report.version}: {report.bytes_sent / 1e6:,.1f} MB in {report.seconds:.2f} s, "
                f"paused for {report.pause_seconds:.2f} s."
            ),
            soft_wrap=True,
        )
