"""One set of NVFP4 activation scales for all ranks. Each has seen other data, and a pipeline stage only its layers."""

from collections.abc import Sequence

from qrefit._manifest.entry import Entry
from qrefit._sharded.ranks import Ranks
from qrefit._weights.scales import MAX_EXPONENT, Exponents, Handover

_NOTHING = -MAX_EXPONENT - 1


def settle_scales(ranks: Ranks, entries: Sequence[Entry], handover: Handover) -> dict[int, float]:
    """A vote. Returns the scale of each entry that has one, and leaves in `handover` what its model is to adopt."""
    places = [place for place, entry in enumerate(entries) if entry.has_global and not entry.frozen]
    in_use: Exponents = handover.exponents
    proposed: Exponents = {}
    if handover.renew and handover.state is not None:
        in_use, proposed = handover.state.in_use, handover.state.proposed
    # As in `scale_for`: a trainer may hold only the language model of a multimodal one.
    names = [entries[place].name for place in places]
    names = [name if name in in_use else name.replace(".language_model.", ".", 1) for name in names]
    values = (exponents.get(name) for exponents in (in_use, proposed) for name in names)
    largest = ranks.vote(*(_NOTHING if value is None else value for value in values))
    chosen = [old if new == _NOTHING else new for old, new in zip(largest, largest[len(names) :], strict=False)]
    agreed = [None if value == _NOTHING else value for value in chosen]
    handover.exponents = in_use | {name: value for name, value in zip(names, agreed, strict=True) if name in in_use}
    return dict(zip(places, map(handover.scale, agreed), strict=True))
