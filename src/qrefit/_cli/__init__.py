"""The `qrefit` command. Each command is one file, which imports torch only once it runs, so that `--help` is quick."""

import typer

from qrefit._cli import bench, check, demo, export, mismatch, plan, push, selftest, serve, status, verify
from qrefit._cli.reporting import reported

app = typer.Typer(
    name="qrefit",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _about() -> None:
    """Quantize a trainer's weights and refit a live rollout engine with them."""


app.command()(reported(demo.demo))
app.command()(reported(plan.plan))
app.command()(reported(export.export))
app.command(context_settings=serve.PASS_ON)(reported(serve.serve))
app.command()(reported(push.push))
app.command()(reported(status.status))
app.command()(reported(verify.verify))
app.command()(reported(check.check))
app.command()(reported(mismatch.mismatch))
app.command(context_settings=serve.PASS_ON)(reported(selftest.selftest))
app.command()(reported(bench.bench))


def main() -> None:
    """Runs the command that `sys.argv` names."""
    app(prog_name="qrefit")
