"""An engine with a draft that only holds what it is sent, each tensor under its name."""

import torch
from torch import nn

import qrefit
from qrefit._dialects import SGLangDialect, members
from qrefit._manifest import Manifest, draft, naming
from qrefit._receiver import Blank, Receiver, probe_parts
from qrefit._transaction import LocalEngine

DIALECT = SGLangDialect(mxfp8_as_fp8=False)


class Holder:
    def __init__(self, entries):
        self.model = nn.Module()
        for entry in entries:
            for name, tensor in members(DIALECT.spell(entry, probe_parts(entry, torch.device("cpu")))):
                *path, leaf = name.split(".")
                module = self.model
                for key in path:
                    module = module._modules.setdefault(key, nn.Module())
                module.register_parameter(leaf, nn.Parameter(torch.zeros_like(tensor), requires_grad=False))

    def load(self, tensors):
        for name, tensor in tensors:
            self.model.get_parameter(name).data.copy_(tensor)

    def post_process(self, module):
        pass


def engine(config, stored, recipe=None):
    """`stored` are the draft's tensors, as its checkpoint has them."""
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in stored.items()}
    manifest = Manifest.resolve(config, recipe or qrefit.Recipe())
    manifest = draft.with_draft(manifest, shapes, {naming.EMBEDDING: True, naming.HEAD: True})
    own, other = Holder(manifest.own), Holder(manifest.draft)
    receiver = Receiver(own, Blank(own.model), manifest, DIALECT)
    receiver.add_draft(other, Blank(nn.ModuleDict({"draft": other.model})))
    local = LocalEngine(receiver)
    local.holders = own, other
    return local


def held(local):
    return {name: tensor for holder in local.holders for name, tensor in holder.model.state_dict().items()}


def differing(local, tensors):
    """Of those that it holds."""
    return [name for name, each in held(local).items() if not torch.equal(each.float(), tensors[name].float())]
