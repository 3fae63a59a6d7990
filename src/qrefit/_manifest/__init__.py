"""Recipe + model = the list of tensors, with the format of each."""

from qrefit._manifest.entry import EXPERT, Entry, Piece, Source
from qrefit._manifest.manifest import Manifest

__all__ = ["EXPERT", "Entry", "Manifest", "Piece", "Source"]
