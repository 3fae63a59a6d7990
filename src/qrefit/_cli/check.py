"""`qrefit check`."""

import dataclasses
import math
from typing import Annotated

import typer

from qrefit._cli.options import Json
from qrefit._cli.push import ApiKey, Url, Weights
from qrefit._cli.reporting import err, out, print_json, printable

Device = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="Where transformers runs the checkpoint, such as cuda:1.")
]


def check(checkpoint: Weights, url: Url, api_key: ApiKey = None, device: Device = "cpu", json: Json = False) -> None:
    """Check that a server computes what transformers does with a checkpoint. Changes nothing; exits 1 if not."""
    import qrefit
    from qrefit._check import CheckFailed
    from qrefit._mismatch.trainer import load_trainer
    from qrefit._weights.widened import open_source
    from qrefit.engines._embedded.engine import _usable

    weights, where = open_source(checkpoint), _usable(device)
    if weights.config.get("quantization_config"):
        raise qrefit.QrefitError(
            f"{checkpoint} is quantized. Give the BF16 checkpoint that the server's was made from."
        )
    with qrefit.connect(url, api_key=api_key) as link, err.status("Running the checkpoint"):
        model = load_trainer(weights, link._manifest, where)
        try:
            report, faults = link.check(model), None
        except CheckFailed as failure:
            if not json:
                raise
            report, faults = failure.report, failure.faults
    if json:
        figures = {name: value if math.isfinite(value) else None for name, value in dataclasses.asdict(report).items()}
        print_json({"passed": faults is None, **figures, "faults": faults})
    else:
        figures_shown = (
            f"k3 is {report.k3:.3g}; it is {report.distance:.3g} away, where rounding explains {report.bound:.3g}"
        )
        out.print(printable(f"The server computes {checkpoint}: {figures_shown}."), soft_wrap=True)
    if faults:
        raise typer.Exit(1)
