"""How a manifest is spelled: tensor names and `quantization_config`, both ways."""

from qrefit._dialects.compressed import CompressedTensorsDialect
from qrefit._dialects.dialect import Dialect, members, unquantized_modules
from qrefit._dialects.modelopt import ModelOptDialect
from qrefit._dialects.native import NativeDialect
from qrefit._dialects.reading import cache_settings, read_config, why_foreign
from qrefit._dialects.sglang import SGLangDialect
from qrefit._errors import RecipeError

__all__ = [
    "DIALECTS",
    "Dialect",
    "SGLangDialect",
    "cache_settings",
    "get_dialect",
    "members",
    "read_config",
    "unquantized_modules",
    "why_foreign",
]

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (CompressedTensorsDialect(), NativeDialect(), ModelOptDialect(), SGLangDialect())
}


def get_dialect(name: str | Dialect) -> Dialect:
    """The dialect of that name, in any letter case."""
    if isinstance(name, Dialect):
        return name
    try:
        return DIALECTS[str(name).strip().lower().replace("_", "-")]
    except KeyError:
        raise RecipeError(f"There is no dialect {name!r}. Choose one of {', '.join(DIALECTS)}.") from None
