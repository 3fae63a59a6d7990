"""`qrefit verify`."""

import typer

from qrefit._cli.options import Json
from qrefit._cli.push import ApiKey, Url, Weights
from qrefit._cli.reporting import out, print_json, printable

SHOWN = 20


def verify(checkpoint: Weights, url: Url, api_key: ApiKey = None, json: Json = False) -> None:
    """Check that a server holds what a cold load of a checkpoint would. Changes nothing; exits 1 on a difference."""
    import qrefit
    from qrefit._weights.widened import open_source

    weights = open_source(checkpoint)
    with qrefit.connect(url, api_key=api_key) as link:
        differing = list(link.verify(weights))
    if json:
        print_json({"equal": not differing, "differing": differing})
    elif differing:
        out.print(
            printable(f"Live tensors that differ from a cold load of {checkpoint}: {len(differing)}"), soft_wrap=True
        )
        for name in differing[:SHOWN]:
            out.print(f"  {printable(name)}", soft_wrap=True)
        if differing[SHOWN:]:
            out.print(f"  and {len(differing) - SHOWN} more, which --json lists")
    else:
        out.print(printable(f"Every live tensor equals a cold load of {checkpoint}."), soft_wrap=True)
    if differing:
        raise typer.Exit(1)
