"""verl's entry point: it imports this module, and calls nothing.

verl hides an error here. A job is safe all the same, since what asks for qrefit is a value of `rollout.quantization`
that verl alone refuses.
"""

from qrefit.integrations.verl._internals import install

install(
    sglang=f"{__package__}._on_sglang",
    vllm=f"{__package__}._on_vllm",
    with_actor=f"{__package__}._actor:with_actor",
    checkpoint_engine=f"{__package__}._checkpoint_engine:CheckpointEngine",
    run_due_check=f"{__package__}._updater:run_due_check",
)
