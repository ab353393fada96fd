"""Starts a model from another's weights where the classes, channels or size differ."""

import json
from collections.abc import Mapping
from dataclasses import replace

import torch

from cm import log
from cm.checkpoints.weights import Weights
from cm.diffusion.model import Model
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.networks.options import check_size

_LABEL_TABLES = ("label_emb.weight", "unet.class_embedding.weight")


def refitted(old: Spec, new: Spec) -> Spec:
    """`new`, with the settings that depend on its size and channels brought along."""
    if old.network == "diffusers":
        if new.label_dropout:
            raise UserError("A diffusers network has no empty label. Drop --label_dropout.")
        config = json.loads(old.network_config)
        check_size(new.image_size, 2 ** (len(config["block_out_channels"]) - 1))
        height, width = new.image_size
        config |= {
            "sample_size": height if height == width else (height, width),
            "in_channels": new.channels + new.cond_channels,
            "out_channels": new.channels * (1 + new.learn_sigma),
            "num_class_embeds": new.num_classes or None,
            "dropout": new.dropout,
        }
        return replace(new, network_config=json.dumps(config))
    if old.network != "adm":
        return new
    old = old.explicit()
    scaled = (r * new.image_size.height // old.image_size.height for r in old.attention_resolutions)
    return replace(new, channel_mult=old.channel_mult, attention_resolutions=tuple(scaled))


@torch.no_grad()
def transplant(base: Weights, model: Model, relatives: Mapping[str, str]) -> None:
    """Copy what fits and list the rest. A new class starts from its entry in `relatives`."""
    anew = []
    tensors = model.net.state_dict()
    for name, tensor in tensors.items():
        old = base.tensors.get(name)
        unnamed = not base.spec.class_names and base.spec.num_classes == model.spec.num_classes
        if name in _LABEL_TABLES and not (unnamed and not relatives):
            rows = {label: row for row, label in enumerate(base.spec.labels)}
            # The average class, or none, is a start that the rest of the network knows.
            tensor.copy_(torch.zeros(()) if old is None else old.mean(0))
            fresh = []
            for row, label in enumerate(model.spec.labels):
                source = rows.get(label, rows.get(relatives.get(label, "")))
                if old is not None and source is not None:
                    tensor[row] = old[source]
                if label not in rows:
                    fresh.append(label)
            if fresh:
                anew.append(f"{name} ({', '.join(fresh[:10])}{', ...' * (len(fresh) > 10)})")
        elif old is not None and old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            anew.append(name)
    log.say(f"starting from {base.path}; tensors started anew: {', '.join(anew) or 'none'}")
    if dropped := [name for name in base.tensors if name not in tensors]:
        log.say(f"tensors left out: {', '.join(dropped[:10])}{', ...' * (len(dropped) > 10)}")
